"""Small checkpoints with random weights, which convert in a moment."""

import json

import numpy as np

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def _family(name, model_type, **keys):
    return {"architectures": [f"{name}ForCausalLM"], "model_type": model_type, **keys}


# More than ten, so that sorting their names would put them in the wrong order.
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SCALES = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 3.0,
}
# What each family changes in CONFIG.
FAMILIES = {
    "qwen2": _family("Qwen2", "qwen2", sliding_window=8, use_sliding_window=False),
    "qwen2moe": _family(
        "Qwen2Moe",
        "qwen2_moe",
        **_EXPERTS,
        shared_expert_intermediate_size=96,
        tie_word_embeddings=False,
    ),
    "qwen3": _family("Qwen3", "qwen3", head_dim=32),
    "qwen3moe": _family("Qwen3Moe", "qwen3_moe", **_EXPERTS, head_dim=32, norm_topk_prob=True),
    "gemma3": _family(
        "Gemma3",
        "gemma3_text",
        num_hidden_layers=3,
        head_dim=32,
        query_pre_attn_scalar=48,
        sliding_window=8,
        sliding_window_pattern=2,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        final_logit_softcapping=3.0,
    ),
    "smollm3": _family("SmolLM3", "smollm3", num_hidden_layers=5, pad_token_id=0),
    "granite": _family("Granite", "granite", **_SCALES, attention_bias=True, mlp_bias=True),
    "granitemoe": _family(
        "GraniteMoe", "granitemoe", **_SCALES, num_local_experts=4, num_experts_per_tok=2
    ),
}


def shortened_tokenizer(checkpoint, size=2000):
    """The real tokenizer's first tokens, with the merges among them."""
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    model = tokenizer["model"]
    vocab = model["vocab"] = {text: i for text, i in model["vocab"].items() if i < size}
    model["merges"] = [
        merge
        for merge in model["merges"]
        if all(text in vocab for text in (*merge.split(" "), merge.replace(" ", "")))
    ]
    return tokenizer


def sentencepiece_tokenizer():
    """Laid out as Llama 2's is."""
    controls = ["<unk>", "<s>", "</s>"]
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["l", "l"], ["e", "l"], ["▁", "▁"], ["o", "r"]]
    texts = [*controls, *(f"<0x{byte:02X}>" for byte in range(256))]
    # Ids run against the merges' order, so that taking one for the other shows.
    texts += [*("".join(pair) for pair in reversed(merges)), *"▁abcdefghijklmnopqrstuvwxyzH"]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": text, "special": True, **flags} for i, text in enumerate(controls)
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [
                {"SpecialToken": {"id": "<s>", "type_id": 0}},
                {"Sequence": {"id": "A", "type_id": 0}},
            ],
            "pair": [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "ByteFallback"},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {text: i for i, text in enumerate(texts)},
            "merges": merges,
        },
    }


def _mlp_shapes(name, hidden, inner):
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {f"{name}.{part}_proj": shape for part, shape in shapes.items()}


def layer_shapes(config):
    kind, hidden, inner = (
        config["architectures"][0],
        config["hidden_size"],
        config["intermediate_size"],
    )
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    shapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    if kind.startswith(("Qwen3", "Gemma3")):
        shapes |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
    if kind.startswith("Gemma3"):
        shapes |= {f"{place}_feedforward_layernorm": (hidden,) for place in ("pre", "post")}
    if "Moe" not in kind:
        return shapes | _mlp_shapes("mlp", hidden, inner)
    if experts := config.get("num_local_experts"):
        return shapes | {
            "block_sparse_moe.router.layer": (experts, hidden),
            "block_sparse_moe.input_linear": (experts, 2 * inner, hidden),
            "block_sparse_moe.output_linear": (experts, hidden, inner),
        }
    for n in range(config["num_experts"]):
        shapes |= _mlp_shapes(f"mlp.experts.{n}", hidden, config["moe_intermediate_size"])
    if shared := config.get("shared_expert_intermediate_size"):
        shapes |= _mlp_shapes("mlp.shared_expert", hidden, shared)
        shapes["mlp.shared_expert_gate"] = (1, hidden)
    return shapes | {"mlp.gate": (config["num_experts"], hidden)}


def random_weights(config):
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{n}.{name}": s for name, s in layer_shapes(config).items()}
    kind = config["architectures"][0]
    norm_mean = 0 if kind.startswith("Gemma3") else 1
    draw = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        mean = norm_mean if len(shape) == 1 else 0
        weights[f"{name}.weight"] = draw.normal(mean, shape[-1] ** -0.5, shape)
        is_biased = config.get("mlp_bias" if "mlp" in name else "attention_bias")
        if kind.startswith("Qwen2"):
            is_biased = name.endswith(("q_proj", "k_proj", "v_proj"))
        if "_proj" in name and is_biased:
            weights[f"{name}.bias"] = draw.normal(0, 0.3, shape[0])
    return weights


def write_safetensors(path, weights, dtype="BF16"):
    header, body = {}, b""
    for name, array in weights.items():
        stored = array.astype("<f2" if dtype == "F16" else "<f4")
        data = (stored.view("<u2")[..., 1::2] if dtype == "BF16" else stored).tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def write_checkpoint(folder, tokenizer, dtype="BF16", files=1, **changes):
    folder.mkdir(exist_ok=True)
    config = CONFIG | changes
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer)
    weights = random_weights(config)
    if files == 1:
        write_safetensors(folder / "model.safetensors", weights, dtype)
        return folder
    places = {name: f"part-{n % files}.safetensors" for n, name in enumerate(weights)}
    write_json(folder / "model.safetensors.index.json", {"weight_map": places})
    for file in set(places.values()):
        part = {name: array for name, array in weights.items() if places[name] == file}
        write_safetensors(folder / file, part, dtype)
    return folder


def write_json(path, data):
    path.write_text(json.dumps(data))
