"""Each family computes what its original weights do, in every form that its checkpoints take."""

import gguf
import numpy as np
import pytest

from tests.engine.models import tiny
from tests.engine.models.puller import refusal
from tests.engine.models.reference import converted_logits, original_logits, relative_error
from warmlane_engine.backend.model import Model
from warmlane_engine.models.pull import cached, pull

# With these, no two experts nearly tie for a token, where rounding could choose the other.
IDS = np.random.default_rng(80).integers(20, 2000, 32).tolist()
GEMMA = tiny.CONFIG | tiny.FAMILIES["gemma3"]


def error_of(folder, quant="F16"):
    return relative_error(
        converted_logits(pull(f"{folder}:{quant}"), IDS), original_logits(folder, IDS)
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_keeps_its_logits(tmp_path, tokenizer, family):
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, files=2, **tiny.FAMILIES[family])
    assert error_of(folder) < 0.005
    with Model(pull(f"{folder}:F16"), load="shape") as model:
        assert model.metadata("general.architecture") == family
        assert model.shape().context_tokens == tiny.CONFIG["max_position_embeddings"]


def test_a_gemma_as_deep_as_the_27b_keeps_its_scale_of_queries(tmp_path, tokenizer):
    deep = GEMMA | {"num_hidden_layers": 62, "intermediate_size": 32}
    assert error_of(tiny.write_checkpoint(tmp_path / "tiny", tokenizer, **deep)) < 0.02


def test_experts_are_quantized_and_their_router_is_not(tmp_path, tokenizer):
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, **tiny.FAMILIES["granitemoe"])
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(pull(str(folder))).tensors}
    assert types["blk.1.ffn_up_exps.weight"] == "Q4_0"
    assert types["blk.1.ffn_gate_inp.weight"] == "F32"


def test_a_gemma_as_transformers_5_saves_it_converts_alike(tmp_path, tokenizer):
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, **GEMMA)
    expected = pull(f"{folder}:F16").read_bytes()
    config = {
        key: GEMMA[key] for key in GEMMA if not key.startswith("rope") and "pattern" not in key
    }
    config["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    config["rope_parameters"] = {
        "full_attention": GEMMA["rope_scaling"] | {"rope_theta": GEMMA["rope_theta"]},
        "sliding_attention": {"rope_type": "default", "rope_theta": GEMMA["rope_local_base_freq"]},
    }
    tiny.write_json(folder / "config.json", config)
    assert pull(f"{folder}:F16").read_bytes() == expected


@pytest.mark.parametrize(
    ("text", "image"),
    [("language_model.model.", "vision_tower."), ("model.language_model.", "model.vision_tower.")],
)
def test_of_a_gemma_that_sees_images_the_text_model_is_taken(tmp_path, tokenizer, text, image):
    config = GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, **config)
    expected = pull(f"{folder}:F16").read_bytes()

    weights = {text + n.removeprefix("model."): w for n, w in tiny.random_weights(config).items()}
    tiny.write_safetensors(folder / "model.safetensors", weights | {f"{image}w": np.ones(4)})
    for key in "num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings":
        del config[key]  # As Google leaves out what equals the default.
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "eos_token_id": 2}
    tiny.write_json(folder / "config.json", outer | {"text_config": config})
    assert pull(f"{folder}:F16").read_bytes() == expected


def test_a_qwen_that_uses_its_window_has_its_context_cut_to_it(tmp_path, tokenizer):
    config = tiny.FAMILIES["qwen2"] | {"use_sliding_window": True, "sliding_window": 128}
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, **config)
    with Model(pull(str(folder)), load="shape") as model:
        assert model.shape().context_tokens == 128


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("qwen2", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, '"llama3"'),
        ("qwen2moe", {"norm_topk_prob": True}, "norm_topk_prob set to true"),
        ("qwen3", {"attention_bias": True}, "attention_bias set to true"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob set to false"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers set to [0]"),
        ("qwen3moe", {"moe_intermediate_size": None}, "lacks moe_intermediate_size"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"hidden_activation": "silu"}, "not gelu_pytorch_tanh"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types for each layer"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1]}, "without rope are not every 4th"),
        ("smollm3", {"no_rope_layer_interval": 2}, "without rope are not every 4th"),
        ("granitemoe", {"num_experts_per_tok": 5}, "more experts for a token than it has"),
        ("granitemoe", {"num_local_experts": 2000}, 'wrong at "num_local_experts"'),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_from_the_config(folder, family, change, words):
    tiny.write_json(folder / "config.json", tiny.CONFIG | tiny.FAMILIES[family] | change)
    assert words in refusal(folder, cached)


def test_a_missing_expert_is_named(tmp_path, tokenizer):
    config = tiny.CONFIG | tiny.FAMILIES["qwen3moe"]
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, **config)
    weights = tiny.random_weights(config)
    del weights["model.layers.1.mlp.experts.7.up_proj.weight"]
    tiny.write_safetensors(folder / "model.safetensors", weights)
    assert "experts.7.up_proj.weight is missing" in refusal(folder)
