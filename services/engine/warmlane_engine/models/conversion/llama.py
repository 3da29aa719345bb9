"""The Llama family: Llama 1 to 3, Mistral, SmolLM2 and whatever else shares their layers."""

from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field

from warmlane_common.errors import quote
from warmlane_engine.models.choice import MODULES
from warmlane_engine.models.conversion.architecture import Count, Positive, Sizes, Weight
from warmlane_engine.models.conversion.checkpoint import Checkpoint


class _Rope(BaseModel):
    kind: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None


class _Config(Sizes):
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    sliding_window: Count | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000
    rope_interleaved: bool = False
    partial_rotary_factor: float = 1
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None


class Llama:
    gguf_name = "llama"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = config = checkpoint.read("config.json", _Config)
        self._rope = rope = config.rope_scaling or config.rope_parameters or _Rope()
        self._theta = (config.rope_parameters or rope).rope_theta or config.rope_theta
        self._kv_heads = config.num_key_value_heads or config.num_attention_heads
        self._head_size = config.head_dim or config.hidden_size // config.num_attention_heads
        self.vocabulary_size = config.vocab_size

        if checkpoint.has(MODULES):
            raise checkpoint.refusal("it is a sentence-transformer, but not one built on BERT")
        if config.hidden_act not in ("silu", "swish"):
            raise checkpoint.refusal(f"its activation is {quote(config.hidden_act)}, not silu")
        if rope.kind not in ("default", "linear", "llama3"):
            raise checkpoint.refusal(f"its rope scaling is {quote(rope.kind)}")
        is_partial = config.partial_rotary_factor != 1 or rope.partial_rotary_factor != 1
        if config.rope_interleaved or is_partial:
            raise checkpoint.refusal("its rope is interleaved or partial")
        is_rotatable = self._head_size > 0 and self._head_size % 2 == 0
        if config.num_attention_heads % self._kv_heads or not is_rotatable:
            raise checkpoint.damage("config.json", "has head counts or sizes that do not fit")
        if rope.kind != "default" and not rope.factor:
            raise checkpoint.damage("config.json", "has rope scaling without a factor")
        self.computed_tensors: dict[str, NDArray[np.float32]] = {}
        if rope.kind == "llama3":
            self.computed_tensors["rope_freqs.weight"] = self._llama3_factors(checkpoint)

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_vocab_size(config.vocab_size)
        # llama.cpp's Llama has no sliding window, so the context must not be longer than one.
        context_tokens = config.max_position_embeddings
        config.describe(writer, min(context_tokens, config.sliding_window or context_tokens))
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._theta)
        if self._rope.kind == "linear" and self._rope.factor:
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self._rope.factor)

    def weights(self) -> list[Weight]:
        config = self._config
        embedding = (config.vocab_size, config.hidden_size)
        weights = [
            Weight("model.embed_tokens.weight", "token_embd.weight", embedding),
            Weight("model.norm.weight", "output_norm.weight", (config.hidden_size,)),
        ]
        if not config.tie_word_embeddings:
            weights.append(Weight("lm_head.weight", "output.weight", embedding))
        for layer in range(config.num_hidden_layers):
            weights += self._layer_weights(f"model.layers.{layer}", f"blk.{layer}")
        return weights

    def is_redundant(self, source: str) -> bool:
        return source == "lm_head.weight" or source.endswith(".rotary_emb.inv_freq")

    def _layer_weights(self, layer: str, block: str) -> list[Weight]:
        config = self._config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * self._head_size
        keys = self._kv_heads * self._head_size
        weights = []
        for source, target, shape, biased in (
            ("input_layernorm", "attn_norm", (hidden,), False),
            ("self_attn.q_proj", "attn_q", (queries, hidden), config.attention_bias),
            ("self_attn.k_proj", "attn_k", (keys, hidden), config.attention_bias),
            ("self_attn.v_proj", "attn_v", (keys, hidden), config.attention_bias),
            ("self_attn.o_proj", "attn_output", (hidden, queries), config.attention_bias),
            ("post_attention_layernorm", "ffn_norm", (hidden,), False),
            ("mlp.gate_proj", "ffn_gate", (inner, hidden), config.mlp_bias),
            ("mlp.up_proj", "ffn_up", (inner, hidden), config.mlp_bias),
            ("mlp.down_proj", "ffn_down", (hidden, inner), config.mlp_bias),
        ):
            rearrange = self._pair_rows if target in ("attn_q", "attn_k") else None
            source, target = f"{layer}.{source}", f"{block}.{target}"
            weights.append(Weight(f"{source}.weight", f"{target}.weight", shape, rearrange))
            if biased:
                weights.append(Weight(f"{source}.bias", f"{target}.bias", shape[:1], rearrange))
        return weights

    def _pair_rows(self, tensor: NDArray[Any]) -> NDArray[Any]:
        """A checkpoint rotates row i of a head with row i + half. llama.cpp rotates neighbours."""
        halves = tensor.reshape(-1, 2, self._head_size // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)

    def _llama3_factors(self, checkpoint: Checkpoint) -> NDArray[np.float32]:
        """What each rotary frequency is divided by: `factor` if it is slow, 1 if it is fast."""
        rope = self._rope
        low, high = rope.low_freq_factor, rope.high_freq_factor
        trained_tokens = rope.original_max_position_embeddings
        if not (rope.factor and low and high and trained_tokens and low <= high):
            raise checkpoint.damage("config.json", "has incomplete llama3 rope scaling")
        frequencies = self._theta ** -(np.arange(0, self._head_size, 2) / self._head_size)
        turns = trained_tokens * frequencies / (2 * np.pi)
        speeds = np.interp(turns, [low, high], [1 / rope.factor, 1])
        return np.asarray(1 / speeds, dtype=np.float32)
