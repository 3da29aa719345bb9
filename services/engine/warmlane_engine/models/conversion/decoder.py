"""Any model that generates text. `families` says how its layers differ from Llama's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from warmlane_engine.models.choice import MODULES
from warmlane_engine.models.conversion.architecture import Weight
from warmlane_engine.models.conversion.checkpoint import Checkpoint
from warmlane_engine.models.conversion.decoder_config import DecoderConfig
from warmlane_engine.models.conversion.families import Family, Part

_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")
_GEMMA_27B_LAYERS = 62


class Decoder:
    def __init__(self, family: Family, checkpoint: Checkpoint) -> None:
        self._family = family
        self._config = config = DecoderConfig.read(checkpoint, family)
        if checkpoint.has(MODULES):
            raise checkpoint.refusal("it is a sentence-transformer, but not one built on BERT")
        self.gguf_name = family.gguf_name
        self.vocabulary_size = config.vocab_size
        self.computed_tensors: dict[str, NDArray[np.float32]] = {}
        if config.rope.kind == "llama3":
            self.computed_tensors["rope_freqs.weight"] = self._llama3_factors(checkpoint)

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_vocab_size(config.vocab_size)
        context_tokens = config.max_position_embeddings
        if config.window_tokens and not self._family.has_window_layers:
            # In a context no longer than the window, it does not matter that llama.cpp has none.
            context_tokens = min(context_tokens, config.window_tokens)
        config.describe(writer, context_tokens)
        writer.add_head_count_kv(config.kv_heads)
        writer.add_key_length(config.head_size)
        writer.add_value_length(config.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(config.head_size)
        writer.add_rope_freq_base(config.theta)
        if config.rope.kind == "linear" and config.rope.factor:
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(config.rope.factor)
        if self._family.has_window_layers and config.window_tokens and any(config.window_layers()):
            writer.add_sliding_window(config.window_tokens)
            writer.add_sliding_window_pattern(config.window_layers())
            theta = config.window_rope.rope_theta or config.rope_local_base_freq
            writer.add_rope_freq_base_swa(theta)
        for key, name in self._family.copied.items():
            if (value := getattr(config, key)) is not None:
                add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
                add(f"{self.gguf_name}.{name}", value)

    def weights(self) -> list[Weight]:
        config = self._config
        embedding, norm = self._shape("vocabulary hidden"), self._shape("hidden")
        weights = [
            Weight("model.embed_tokens.weight", "token_embd.weight", embedding),
            Weight("model.norm.weight", "output_norm.weight", norm, self._change("output_norm")),
        ]
        if not config.tie_word_embeddings:
            weights.append(Weight("lm_head.weight", "output.weight", embedding))
        for layer in range(config.num_hidden_layers):
            for part in self._family.layer:
                weights += self._part_weights(part, layer)
        return weights

    def is_redundant(self, source: str) -> bool:
        return (
            source == "lm_head.weight"
            or source.endswith(".rotary_emb.inv_freq")
            or source.removeprefix("model.").startswith(_IMAGE_PARTS)
        )

    def _part_weights(self, part: Part, layer: int) -> list[Weight]:
        source, target = f"model.layers.{layer}.{part.source}", f"blk.{layer}.{part.target}"
        shape, change = self._shape(part.shape), self._change(part.target)
        weight = Weight(
            f"{source}.weight",
            f"{target}.weight",
            shape,
            change,
            # A router is small, and its rounding would send tokens to other experts.
            float32=part.target.startswith("ffn_gate_inp"),
            stacked="{}" in source,
            half=part.half,
        )
        for key, targets in self._family.biases.items():
            if part.target in targets and getattr(self._config, key):
                return [weight, Weight(f"{source}.bias", f"{target}.bias", shape[:1], change)]
        return [weight]

    def _shape(self, dimensions: str) -> tuple[int, ...]:
        config = self._config
        sizes = {
            "one": 1,
            "vocabulary": config.vocab_size,
            "hidden": config.hidden_size,
            "inner": config.intermediate_size,
            "head": config.head_size,
            "queries": config.num_attention_heads * config.head_size,
            "keys": config.kv_heads * config.head_size,
            "experts": config.num_experts or 0,
            "expert": config.moe_intermediate_size or 0,
            "shared": config.shared_expert_intermediate_size or 0,
        }
        return tuple(sizes[name] for name in dimensions.split())

    def _change(self, target: str) -> Callable[[NDArray[Any]], NDArray[Any]] | None:
        if target in ("attn_q", "attn_k") and self._family.rotates_neighbours:
            return self._pair_rows
        if target.endswith("_norm") and (offset := self._family.norm_offset):
            scale = self._query_scale() if target == "attn_q_norm" else 1
            return lambda norm: (norm + offset) * scale
        return None

    def _pair_rows(self, tensor: NDArray[Any]) -> NDArray[Any]:
        """A checkpoint rotates row i of a head with row i + half. llama.cpp rotates neighbours."""
        halves = tensor.reshape(-1, 2, self._config.head_size // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)

    def _query_scale(self) -> float:
        """GGUF has no key for Gemma's scale of queries, so their norm corrects the default."""
        config = self._config
        guess = config.head_size
        if config.num_hidden_layers == _GEMMA_27B_LAYERS:
            guess = config.hidden_size // config.num_attention_heads
        return float((guess / (config.query_pre_attn_scalar or guess)) ** 0.5)

    def _llama3_factors(self, checkpoint: Checkpoint) -> NDArray[np.float32]:
        """What each rotary frequency is divided by: `factor` if it is slow, 1 if it is fast."""
        rope, head_size = self._config.rope, self._config.head_size
        low, high = rope.low_freq_factor, rope.high_freq_factor
        trained_tokens = rope.original_max_position_embeddings
        if not (rope.factor and low and high and trained_tokens and low <= high):
            raise checkpoint.damage("config.json", "has incomplete llama3 rope scaling")
        frequencies = self._config.theta ** -(np.arange(0, head_size, 2) / head_size)
        turns = trained_tokens * frequencies / (2 * np.pi)
        speeds = np.interp(turns, [low, high], [1 / rope.factor, 1])
        return np.asarray(1 / speeds, dtype=np.float32)
