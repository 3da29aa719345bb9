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


def random_weights(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        shapes |= {
            f"{layer}.input_layernorm": (hidden,),
            f"{layer}.post_attention_layernorm": (hidden,),
            f"{layer}.self_attn.q_proj": (queries, hidden),
            f"{layer}.self_attn.k_proj": (keys, hidden),
            f"{layer}.self_attn.v_proj": (keys, hidden),
            f"{layer}.self_attn.o_proj": (hidden, queries),
            f"{layer}.mlp.gate_proj": (inner, hidden),
            f"{layer}.mlp.up_proj": (inner, hidden),
            f"{layer}.mlp.down_proj": (hidden, inner),
        }
    draw = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = draw.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
        if "_proj" in name and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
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
