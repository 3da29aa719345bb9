"""A Llama in NumPy over the original weights. It shares no code with the converter."""

import json

import llama_cpp
import numpy as np


def read_weights(folder):
    weights = {}
    for path in folder.glob("*.safetensors"):
        data = np.memmap(path, mode="r")
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(bytes(data[8:start]))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            raw = data[start:][slice(*entry["data_offsets"])]
            if entry["dtype"] == "BF16":
                raw = np.pad(raw.reshape(-1, 2), ((0, 0), (2, 0)))
            kind = "<f2" if entry["dtype"] == "F16" else "<f4"
            weights[name] = np.asarray(raw).view(kind).reshape(entry["shape"])
    return weights


def rope_frequencies(config, head_size):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or config["rope_theta"]
    plain = 1 / theta ** (np.arange(0, head_size, 2) / head_size)
    if rope.get("rope_type", rope.get("type")) != "llama3":
        return plain / rope.get("factor", 1)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    wavelengths = 2 * np.pi / plain
    kept = np.clip(
        (rope["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1
    )
    return kept * plain + (1 - kept) * plain / rope["factor"]


def original_logits(folder, ids):
    config = json.loads((folder / "config.json").read_text())
    weights = read_weights(folder)
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    angles = np.outer(np.arange(len(ids)), rope_frequencies(config, size))
    cos, sin = np.cos(angles).astype("f4"), np.sin(angles).astype("f4")
    future = np.triu(np.full((len(ids), len(ids)), -np.inf, "f4"), 1)

    def norm(x, name):
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / rms * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def by_head(x):
        x = x.reshape(len(ids), -1, size).swapaxes(0, 1)
        return x.repeat(heads // len(x), axis=0)

    def rotate(x):
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x = weights["model.embed_tokens.weight"][ids].astype("f4")
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (by_head(linear(h, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        scores = rotate(q) @ rotate(k).swapaxes(1, 2) / size**0.5 + future
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(len(ids), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(norm(x, "model.norm"), head)


def converted_logits(path, ids):
    model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1)
    try:
        model.eval(ids)
        return model.scores[: len(ids)].copy()
    finally:
        model.close()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
