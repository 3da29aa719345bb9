"""LoRA adapters with random weights, as PEFT and as llama.cpp's converter write them."""

import gguf
import numpy as np

from tests.engine.models import tiny

SMOLLM = tiny.CONFIG | {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def random_pairs(shapes, seed, rank=6, strength=0.1):
    """For each matrix's name, its A and B."""
    draws = np.random.default_rng(seed)

    def matrix(rows, columns, size):
        return (size * draws.standard_normal((rows, columns), np.float32)).astype(np.float16)

    return {
        name: (matrix(rank, columns, columns**-0.5), matrix(rows, rank, strength))
        for name, (rows, columns) in shapes.items()
    }


def linear_shapes(config):
    """The modules that PEFT's "all-linear" adapts in a dense model."""
    layer = {name: shape for name, shape in tiny.layer_shapes(config).items() if "_proj" in name}
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{n}.{name}": shape for n in layers for name, shape in layer.items()}


def write_peft(folder, pairs, **config):
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write_json(folder / "adapter_config.json", {"peft_type": "LORA", "lora_alpha": 6} | config)
    weights = {
        f"base_model.model.{module}.lora_{side}.weight": matrix
        for module, pair in pairs.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    tiny.write_safetensors(folder / "adapter_model.safetensors", weights, "F16")
    return folder


def write_gguf(path, architecture, pairs, alpha=6):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, pair in pairs.items():
        for side, matrix in zip("ab", pair, strict=True):
            writer.add_tensor(f"{name}.lora_{side}", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
