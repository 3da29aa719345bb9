"""LoRA adapters as PEFT writes them."""

from tests.engine.models import tiny

SMOLLM = tiny.CONFIG | {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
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
