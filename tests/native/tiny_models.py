"""Writes tiny GGUFs of real architectures, with random weights and no tokenizer."""

import gguf
import numpy as np

ARCHITECTURES = "qwen3", "qwen3moe", "gemma2", "gemma3", "gpt-oss", "lfm2", "mamba"
VOCABULARY = 301
WIDTH, HEADS, KV_HEADS, HEAD, FF, EXPERTS, WINDOW, LAYERS = 128, 4, 2, 32, 96, 4, 16, 6


def write(path, architecture, changes=None):
    """`changes` are added to the tensors of those names."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    describe(writer, architecture)
    rng = np.random.default_rng(7)
    for name, shape in tensors(architecture):
        values = rng.standard_normal(shape, np.float32)
        if name.endswith("ssm_a"):
            values = -np.exp(values - 2)
        elif "norm" in name:
            values = 1 + values / 10
        elif len(shape) > 1:
            values *= shape[-1] ** -0.5
        values += (changes or {}).get(name, 0)
        is_matrix = (
            len(shape) > 1 and shape[-1] % 32 == 0 and "bias" not in name and "inp" not in name
        )
        writer.add_tensor(name, values.astype(np.float16) if is_matrix else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def describe(writer, architecture):
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_feed_forward_length(0 if architecture == "mamba" else FF)
    writer.add_head_count(0 if architecture == "mamba" else HEADS)
    if architecture == "mamba":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)
        return
    writer.add_head_count_kv([0, KV_HEADS] * (LAYERS // 2) if architecture == "lfm2" else KV_HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    if architecture in ("gemma2", "gemma3", "gpt-oss"):
        writer.add_sliding_window(WINDOW)
    if architecture == "lfm2":
        writer.add_shortconv_l_cache(3)
    if architecture in ("qwen3moe", "gpt-oss"):
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(FF)


def tensors(architecture):
    """All but gpt-oss use their token embeddings as their output layer."""
    yield "token_embd.weight", (VOCABULARY, WIDTH)
    if architecture == "gpt-oss":
        yield "output.weight", (VOCABULARY, WIDTH)
    yield f"{'token_embd' if architecture == 'lfm2' else 'output'}_norm.weight", (WIDTH,)
    for layer in range(LAYERS):
        shapes = {"attn_norm": (WIDTH,), **_mixer(architecture, layer), **_ffn(architecture)}
        for name, shape in shapes.items():
            is_whole = name.endswith(("bias", "ssm_a", "ssm_d"))
            yield f"blk.{layer}.{name}{'' if is_whole else '.weight'}", shape
            if architecture == "gpt-oss" and len(shape) > 1:
                yield f"blk.{layer}.{name}.bias", shape[:-1]


def _mixer(architecture, layer):
    inner = 2 * WIDTH
    if architecture == "mamba":
        return {
            "ssm_in": (2 * inner, WIDTH),
            "ssm_conv1d": (inner, 4),
            "ssm_conv1d.bias": (inner,),
            "ssm_x": (4 + 2 * 16, inner),
            "ssm_dt": (inner, 4),
            "ssm_dt.bias": (inner,),
            "ssm_a": (inner, 16),
            "ssm_d": (inner,),
            "ssm_out": (WIDTH, inner),
        }
    if architecture == "lfm2" and layer % 2 == 0:
        return {
            "shortconv.conv": (WIDTH, 3),
            "shortconv.in_proj": (3 * WIDTH, WIDTH),
            "shortconv.out_proj": (WIDTH, WIDTH),
        }
    shapes = {"attn_q": (HEADS * HEAD, WIDTH), "attn_output": (WIDTH, HEADS * HEAD)}
    shapes |= dict.fromkeys(["attn_k", "attn_v"], (KV_HEADS * HEAD, WIDTH))
    if architecture == "gpt-oss":
        return shapes | {"attn_sinks": (HEADS,)}
    if architecture == "gemma2":
        return shapes
    return shapes | dict.fromkeys(["attn_q_norm", "attn_k_norm"], (HEAD,))


def _ffn(architecture):
    if architecture == "mamba":
        return {}
    norms = ["post_attention_norm" if architecture == "gpt-oss" else "ffn_norm"]
    norms += ["post_attention_norm", "post_ffw_norm"] * architecture.startswith("gemma")
    matrices = {"ffn_gate": (FF, WIDTH), "ffn_up": (FF, WIDTH), "ffn_down": (WIDTH, FF)}
    if architecture in ("qwen3moe", "gpt-oss"):
        matrices = {f"{name}_exps": (EXPERTS, *shape) for name, shape in matrices.items()}
        matrices["ffn_gate_inp"] = (EXPERTS, WIDTH)
    return dict.fromkeys(norms, (WIDTH,)) | matrices
