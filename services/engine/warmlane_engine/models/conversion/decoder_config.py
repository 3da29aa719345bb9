"""The config.json of a model that generates text. Defaults are those of transformers' Llama."""

import json
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from warmlane_common.errors import quote
from warmlane_engine.models.conversion.architecture import Count, Positive, Sizes
from warmlane_engine.models.conversion.checkpoint import Checkpoint
from warmlane_engine.models.conversion.families import Family

_FILE = "config.json"


class Rope(BaseModel):
    kind: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    # A model with two kinds of layer has these instead.
    full_attention: "Rope | None" = None
    sliding_attention: "Rope | None" = None


class _File(BaseModel):
    model_config = ConfigDict(extra="allow")
    text_config: dict[str, Any] | None = None  # In a model that also sees images.
    tie_word_embeddings: bool | None = None


class DecoderConfig(Sizes):
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = Field(
        "silu", validation_alias=AliasChoices("hidden_activation", "hidden_act")
    )
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    qkv_bias: bool = True
    mlp_bias: bool = False

    rope_theta: Positive = 10_000
    rope_local_base_freq: Positive = 10_000
    rope_interleaved: bool = False
    partial_rotary_factor: float = 1
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    no_rope_layers: list[bool] | None = None  # Despite its name, true for a layer with rope.
    no_rope_layer_interval: Count = 4

    sliding_window: int | None = Field(None, ge=0, lt=2**31)
    use_sliding_window: bool = True
    sliding_window_pattern: Count = 6
    layer_types: list[str] | None = None
    use_bidirectional_attention: bool | None = False

    num_experts: int | None = Field(  # llama.cpp aborts on more.
        None, gt=0, le=1024, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None

    query_pre_attn_scalar: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @classmethod
    def read(cls, checkpoint: Checkpoint, family: Family) -> Self:
        """Refuses what llama.cpp would compute differently from transformers."""
        file = checkpoint.read(_FILE, _File)
        keys = {**family.defaults, **(file.text_config or file.model_extra or {})}
        if file.tie_word_embeddings is not None:
            keys["tie_word_embeddings"] = file.tie_word_embeddings
        if "use_sliding_window" not in family.defaults:  # The other families have no such switch.
            keys.pop("use_sliding_window", None)
        config = checkpoint.validate(_FILE, keys, cls)
        if reason := config._unsupported(family):
            raise checkpoint.refusal(reason)
        if fault := config._fault(family):
            raise checkpoint.damage(_FILE, fault)
        return config

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        rope = self.rope_scaling or self.rope_parameters or Rope()
        return rope.full_attention or rope

    @property
    def theta(self) -> float:
        rope = self.rope_parameters or self.rope
        return (rope.full_attention or rope).rope_theta or self.rope_theta

    @property
    def window_rope(self) -> Rope:
        return (self.rope_parameters or self.rope).sliding_attention or Rope()

    @property
    def window_tokens(self) -> int | None:
        is_used = self.use_sliding_window or "sliding_attention" in (self.layer_types or [])
        return self.sliding_window if is_used else None

    def window_layers(self) -> list[bool]:
        if self.layer_types:
            return [kind == "sliding_attention" for kind in self.layer_types]
        return self._all_but_every(self.sliding_window_pattern)

    def _all_but_every(self, interval: int) -> list[bool]:
        return [(layer + 1) % interval != 0 for layer in range(self.num_hidden_layers)]

    def _unsupported(self, family: Family) -> str | None:
        if self.hidden_act not in family.activations:
            return f"its activation is {quote(self.hidden_act)}, not {family.activations[0]}"
        if self.rope.kind not in family.rope_kinds:
            return f"its rope scaling is {quote(self.rope.kind)}"
        if self.window_rope.kind != "default":
            return "its sliding-window layers have rope scaling"
        is_partial = self.partial_rotary_factor != 1 or self.rope.partial_rotary_factor != 1
        if self.rope_interleaved or is_partial:
            return "its rope is interleaved or partial"
        if interval := family.no_rope_interval:
            rotated = self.no_rope_layers or self._all_but_every(self.no_rope_layer_interval)
            if rotated[: self.num_hidden_layers] != self._all_but_every(interval):
                return f"its layers without rope are not every {interval}th"
        for key, value in family.fixed.items():
            if ((actual := getattr(self, key)) or None) != (value or None):  # null means "off".
                return f"llama.cpp cannot run it with {key} set to {json.dumps(actual)[:40]}"
        return None

    def _fault(self, family: Family) -> str | None:
        is_rotatable = self.head_size > 0 and self.head_size % 2 == 0
        if self.num_attention_heads % self.kv_heads or not is_rotatable:
            return "has head counts or sizes that do not fit"
        if self.rope.kind != "default" and not self.rope.factor:
            return "has rope scaling without a factor"
        if family.has_window_layers and len(self.window_layers()) != self.num_hidden_layers:
            return "does not have one of layer_types for each layer"
        if "num_experts" in family.copied:
            if missing := [key for key in family.copied if getattr(self, key) is None]:
                return f"lacks {missing[0]}"
            if (self.num_experts_per_tok or 0) > (self.num_experts or 0):
                return "uses more experts for a token than it has"
        return None
