"""Converted models compute what their original weights do."""

import gguf
import numpy as np
import pytest
import tokenizers

from tests.engine.models import tiny
from tests.engine.models.puller import refusal
from tests.engine.models.reference import converted_logits, original_logits, relative_error
from warmlane_engine.backend.model import Model
from warmlane_engine.models.pull import cached, pull

IDS = np.random.default_rng(1).integers(20, 2000, 64).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def test_the_real_model_in_f16_chooses_the_tokens_that_its_original_weights_do(checkpoint):
    text = (
        "<|im_start|>user\nName the capital of France, then count to five.<|im_end|>\n"
        "<|im_start|>assistant\nThe capital of France is Paris. One, two, three, four, five."
    )
    own = tokenizers.Tokenizer.from_file(checkpoint / "tokenizer.json").compile()
    ids = list(own.encode(text).ids)
    expected = original_logits(checkpoint, ids)
    actual = converted_logits(pull(f"{checkpoint}:F16"), ids)
    assert actual.argmax(-1).tolist() == expected.argmax(-1).tolist()
    assert relative_error(actual, expected) < 0.01
    assert "capital of France is Paris" in own.decode(expected.argmax(-1).tolist())


@pytest.mark.parametrize(
    "variant",
    [
        {"dtype": "F16", "files": 3},
        {"dtype": "F32", "tie_word_embeddings": False},
        {"architectures": ["MistralForCausalLM"], "head_dim": 32},
        {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
        {"rope_scaling": LLAMA3_ROPE},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 200.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 200.0}},
    ],
    ids=lambda variant: "+".join(variant),
)
def test_each_kind_of_checkpoint_keeps_its_logits(tmp_path, tokenizer, variant):
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, **variant)
    actual = converted_logits(pull(f"{folder}:F16"), IDS)
    assert relative_error(actual, original_logits(folder, IDS)) < 0.005


@pytest.mark.parametrize(
    ("suffix", "tensor_type", "tolerance"),
    [(":q8_0", "Q8_0", 0.05), ("", "Q4_0", 0.35), (":Q4_K_M", "Q4_K", 0.35)],
)
def test_quantized_models_stay_close(tmp_path, tokenizer, suffix, tensor_type, tolerance):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, **sizes)
    path = pull(f"{folder}{suffix}")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert types["blk.0.attn_q.weight"] == tensor_type
    assert relative_error(converted_logits(path, IDS), original_logits(folder, IDS)) < tolerance


def test_a_sliding_window_caps_the_context(folder):
    window = {"sliding_window": 128, "use_sliding_window": False}  # Mistral ignores Qwen's switch.
    tiny.write_json(folder / "config.json", tiny.CONFIG | window)
    with Model(pull(str(folder)), load="shape") as model:
        assert model.shape().context_tokens == 128


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"architectures": ["Phi3ForCausalLM"]}, '"Phi3ForCausalLM", not Llama, Mistral, Qwen2'),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, '"yarn"'),
        ({"hidden_act": "gelu"}, '"gelu"'),
        ({"partial_rotary_factor": 0.5}, "partial"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
    ],
)
def test_what_cannot_be_converted_is_sent_to_a_gguf_repository(folder, change, words):
    tiny.write_json(folder / "config.json", tiny.CONFIG | change)
    message = refusal(folder)
    assert words in message
    assert message.endswith("Use a GGUF repository of this model.")
    assert refusal(folder, cached) == message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": "wide"}, 'config.json is wrong at "hidden_size"'),
        ({"intermediate_size": 96}, "has shape (128, 64), where config.json implies (96, 64)"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"num_hidden_layers": 1}, 'unknown tensor, "model.layers.1.'),
        ({"num_key_value_heads": 3}, "head counts"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "incomplete llama3"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(folder, change, words):
    tiny.write_json(folder / "config.json", tiny.CONFIG | change)
    assert words in refusal(folder)


@pytest.mark.parametrize("value", [1e6, np.nan])
def test_weights_beyond_f16_are_refused(folder, value):
    weights = tiny.random_weights(tiny.CONFIG)
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = value
    tiny.write_safetensors(folder / "model.safetensors", weights)
    assert "up_proj.weight has values that F16 cannot hold" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "kept_bytes", "words"),
    [
        ("model.safetensors", 100_000, "model.safetensors is truncated"),
        ("model.safetensors", 100, "model.safetensors is truncated"),
        ("model.safetensors", 0, "model.safetensors is truncated"),
        ("config.json", 20, "config.json is not valid JSON"),
        ("tokenizer.json", 20, "tokenizer.json is not valid JSON"),
    ],
)
def test_a_truncated_file_is_named(folder, name, kept_bytes, words):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept_bytes])
    assert words in refusal(folder)


def test_a_missing_part_of_the_weights_is_named(tmp_path, tokenizer):
    folder = tiny.write_checkpoint(tmp_path / "tiny", tokenizer, files=2)
    (folder / "part-1.safetensors").unlink()
    assert "part-1.safetensors cannot be read" in refusal(folder)
