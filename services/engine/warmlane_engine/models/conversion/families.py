"""The families of models that generate text, as a table of how each differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Part(NamedTuple):
    """A tensor of every layer. `source` has `{}` where each expert has a tensor of its own."""

    source: str
    target: str
    shape: str  # The name of each dimension's size.
    half: int | None = None  # The half of the source's rows that it takes, if not all.


@dataclass(frozen=True)
class Family:
    gguf_name: str
    layer: tuple[Part, ...]
    # What transformers assumes for keys that config.json lacks, where that is not as for Llama.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Keys of config.json that llama.cpp can compute with only one value.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # Keys of config.json that are copied, and their GGUF names.
    copied: Mapping[str, str] = field(default_factory=dict)
    # Keys of config.json that give tensors a bias.
    biases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    activations: tuple[str, ...] = ("silu", "swish")
    rope_kinds: tuple[str, ...] = ("default", "linear")
    rotates_neighbours: bool = False  # In llama.cpp. Checkpoints rotate one half with the other.
    no_rope_interval: int | None = None  # llama.cpp leaves rope out of every so many layers.
    norm_offset: float = 0  # What the model adds to the stored weights of its norms.
    has_window_layers: bool = False  # Whether llama.cpp has a sliding window for this family.


_ATTENTION = (
    Part("input_layernorm", "attn_norm", "hidden"),
    Part("self_attn.q_proj", "attn_q", "queries hidden"),
    Part("self_attn.k_proj", "attn_k", "keys hidden"),
    Part("self_attn.v_proj", "attn_v", "keys hidden"),
    Part("self_attn.o_proj", "attn_output", "hidden queries"),
)
_HEAD_NORMS = (
    Part("self_attn.q_norm", "attn_q_norm", "head"),
    Part("self_attn.k_norm", "attn_k_norm", "head"),
)
_MIDDLE_NORM = Part("post_attention_layernorm", "ffn_norm", "hidden")
_SANDWICH_NORMS = (
    Part("post_attention_layernorm", "post_attention_norm", "hidden"),
    Part("pre_feedforward_layernorm", "ffn_norm", "hidden"),
    Part("post_feedforward_layernorm", "post_ffw_norm", "hidden"),
)
_DENSE = (
    Part("mlp.gate_proj", "ffn_gate", "inner hidden"),
    Part("mlp.up_proj", "ffn_up", "inner hidden"),
    Part("mlp.down_proj", "ffn_down", "hidden inner"),
)
_SEPARATE_EXPERTS = (
    Part("mlp.gate", "ffn_gate_inp", "experts hidden"),
    Part("mlp.experts.{}.gate_proj", "ffn_gate_exps", "experts expert hidden"),
    Part("mlp.experts.{}.up_proj", "ffn_up_exps", "experts expert hidden"),
    Part("mlp.experts.{}.down_proj", "ffn_down_exps", "experts hidden expert"),
)
_SHARED_EXPERT = (
    Part("mlp.shared_expert_gate", "ffn_gate_inp_shexp", "one hidden"),
    Part("mlp.shared_expert.gate_proj", "ffn_gate_shexp", "shared hidden"),
    Part("mlp.shared_expert.up_proj", "ffn_up_shexp", "shared hidden"),
    Part("mlp.shared_expert.down_proj", "ffn_down_shexp", "hidden shared"),
)
_FUSED_EXPERTS = (
    Part("block_sparse_moe.router.layer", "ffn_gate_inp", "experts hidden"),
    Part("block_sparse_moe.input_linear", "ffn_gate_exps", "experts inner hidden", half=0),
    Part("block_sparse_moe.input_linear", "ffn_up_exps", "experts inner hidden", half=1),
    Part("block_sparse_moe.output_linear", "ffn_down_exps", "experts hidden inner"),
)

_QKV = ("attn_q", "attn_k", "attn_v")
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}
_EXPERTS_IN_EVERY_LAYER = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_EXPERT_COUNTS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_EXPERT_SIZES = _EXPERT_COUNTS | {"moe_intermediate_size": "expert_feed_forward_length"}
_GRANITE_SCALES = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}

_LLAMA = Family(
    "llama",
    layer=(*_ATTENTION, _MIDDLE_NORM, *_DENSE),
    biases={
        "attention_bias": (*_QKV, "attn_output"),
        "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
    },
    rope_kinds=("default", "linear", "llama3"),
    rotates_neighbours=True,
)
_QWEN2 = Family("qwen2", _LLAMA.layer, defaults=_QWEN_DEFAULTS, biases={"qkv_bias": _QKV})
_GEMMA3 = Family(
    "gemma3",
    layer=(*_ATTENTION, *_HEAD_NORMS, *_SANDWICH_NORMS, *_DENSE),
    defaults={  # The published configs of the models that see images rely on these.
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    fixed={
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    copied={"final_logit_softcapping": "final_logit_softcapping"},
    activations=("gelu_pytorch_tanh",),
    norm_offset=1,
    has_window_layers=True,
)

# By the class that config.json names.
FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": _QWEN2,
    "Qwen2MoeForCausalLM": replace(
        _QWEN2,
        gguf_name="qwen2moe",
        layer=(*_ATTENTION, _MIDDLE_NORM, *_SEPARATE_EXPERTS, *_SHARED_EXPERT),
        fixed=_EXPERTS_IN_EVERY_LAYER | {"norm_topk_prob": False, "tie_word_embeddings": False},
        copied=_EXPERT_SIZES
        | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
    ),
    "Qwen3ForCausalLM": Family(
        "qwen3",
        layer=(*_LLAMA.layer, *_HEAD_NORMS),
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        fixed={"attention_bias": False},
    ),
    "Qwen3MoeForCausalLM": Family(
        "qwen3moe",
        layer=(*_ATTENTION, *_HEAD_NORMS, _MIDDLE_NORM, *_SEPARATE_EXPERTS),
        defaults=_QWEN_DEFAULTS,
        fixed=_EXPERTS_IN_EVERY_LAYER | {"norm_topk_prob": True, "attention_bias": False},
        copied=_EXPERT_SIZES,
    ),
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3,
    "SmolLM3ForCausalLM": Family(
        "smollm3",
        _LLAMA.layer,
        defaults={
            "max_position_embeddings": 32_768,
            "use_sliding_window": False,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
        fixed={"attention_bias": False, "mlp_bias": False},
        rotates_neighbours=True,
        no_rope_interval=4,
    ),
    "GraniteForCausalLM": replace(_LLAMA, gguf_name="granite", copied=_GRANITE_SCALES),
    "GraniteMoeForCausalLM": replace(
        _LLAMA,
        gguf_name="granitemoe",
        layer=(*_ATTENTION, _MIDDLE_NORM, *_FUSED_EXPERTS),
        copied=_GRANITE_SCALES | _EXPERT_COUNTS,
    ),
}
