"""Each family in NumPy over the original weights. It shares no code with the converter."""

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


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


class Original:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = read_weights(folder)
        self.kind = self.config["architectures"][0].removesuffix("ForCausalLM")
        self.is_gemma = self.kind == "Gemma3"

    def logits(self, ids):
        config = self.config
        x = self.weights["model.embed_tokens.weight"][ids].astype("f4")
        x *= (
            config["hidden_size"] ** 0.5 if self.is_gemma else config.get("embedding_multiplier", 1)
        )
        residual = config.get("residual_multiplier", 1)
        for n in range(config["num_hidden_layers"]):
            layer = f"model.layers.{n}"
            h = self.attention(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", n)
            if self.is_gemma:
                x = x + self.norm(h, f"{layer}.post_attention_layernorm")
                h = self.mlp(self.norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
                x = x + self.norm(h, f"{layer}.post_feedforward_layernorm")
            else:
                x = x + residual * h
                h = self.norm(x, f"{layer}.post_attention_layernorm")
                h = self.experts(h, layer) if "Moe" in self.kind else self.mlp(h, f"{layer}.mlp")
                x = x + residual * h
        head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
        logits = self.linear(self.norm(x, "model.norm"), head) / config.get("logits_scaling", 1)
        cap = config.get("final_logit_softcapping")
        return cap * np.tanh(logits / cap) if cap else logits

    def norm(self, x, name):
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / rms * (self.weights[f"{name}.weight"] + self.is_gemma)

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def attention(self, x, name, n):
        config, heads = self.config, self.config["num_attention_heads"]
        size = config.get("head_dim") or config["hidden_size"] // heads

        def by_head(part):
            y = self.linear(x, f"{name}.{part}_proj").reshape(len(x), -1, size).swapaxes(0, 1)
            if f"{name}.{part}_norm.weight" in self.weights:
                y = self.norm(y, f"{name}.{part}_norm")
            return y.repeat(heads // len(y), axis=0)

        frequencies, window = rope_frequencies(config, size), len(x)
        if self.is_gemma and (n + 1) % config["sliding_window_pattern"]:
            frequencies = rope_frequencies({"rope_theta": config["rope_local_base_freq"]}, size)
            window = config["sliding_window"]
        if self.kind == "SmolLM3" and n % 4 == 3:
            frequencies = 0 * frequencies
        positions = np.arange(len(x))
        angles = np.outer(positions, frequencies)
        cos, sin = np.cos(angles).astype("f4"), np.sin(angles).astype("f4")

        def rotate(y):
            a, b = np.split(y, 2, axis=-1)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        scale = config.get(
            "attention_multiplier", config.get("query_pre_attn_scalar", size) ** -0.5
        )
        scores = rotate(by_head("q")) @ rotate(by_head("k")).swapaxes(1, 2) * scale
        ages = np.subtract.outer(positions, positions)
        mixed = softmax(np.where((ages >= 0) & (ages < window), scores, -np.inf)) @ by_head("v")
        return self.linear(mixed.swapaxes(0, 1).reshape(len(x), -1), f"{name}.o_proj")

    def mlp(self, x, name):
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        opening = (8 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3) if self.is_gemma else gate
        return self.linear(gate * sigmoid(opening) * up, f"{name}.down_proj")

    def experts(self, x, layer):
        if self.kind == "GraniteMoe":
            name = f"{layer}.block_sparse_moe"
            shares = softmax(self.linear(x, f"{name}.router.layer"))
            gate, up = np.split(
                x @ self.weights[f"{name}.input_linear.weight"].swapaxes(1, 2), 2, -1
            )
            down = self.weights[f"{name}.output_linear.weight"].swapaxes(1, 2)
            outputs = gate * sigmoid(gate) * up @ down
        else:
            shares = softmax(self.linear(x, f"{layer}.mlp.gate"))
            outputs = [self.mlp(x, f"{layer}.mlp.experts.{n}") for n in range(shares.shape[1])]
        shares *= shares >= np.sort(shares)[:, [-self.config["num_experts_per_tok"]]]
        mixed = np.einsum("te,eth->th", shares, outputs)
        if self.kind != "Qwen2Moe":
            return mixed / shares.sum(-1, keepdims=True)
        share = sigmoid(self.linear(x, f"{layer}.mlp.shared_expert_gate"))
        return mixed + share * self.mlp(x, f"{layer}.mlp.shared_expert")


def original_logits(folder, ids):
    return Original(folder).logits(ids)


def converted_logits(path, ids):
    model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1)
    try:
        model.eval(ids)
        return model.scores[: len(ids)].copy()
    finally:
        model.close()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
