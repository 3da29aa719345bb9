"""Tiny chat models of real architectures, whose answers depend on all of their state.

A token is a byte. The weights are random, and the answers are lowercase letters.
"""

import gguf
import numpy as np

from tests.native import tiny_models

ARCHITECTURES = "gemma3", "lfm2", "mamba", "qwen3moe"
_CHATML = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant{{ '\\n' }}"""
# As in Gemma's, no token marks the end of the system message: it begins the first user's turn.
_FOLDED = """<|im_start|>user
{% for m in messages %}{{ m.content }}{% if m.role == 'system' %}

{% else %}<|im_end|>
<|im_start|>{{ 'model' if m.role == 'user' else 'user' }}
{% endif %}{% endfor %}"""
_LETTERS = slice(ord("a"), ord("z") + 1)


def write(path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    tiny_models.describe(writer, architecture)
    _add_tokenizer(writer)
    writer.add_chat_template(_FOLDED if architecture == "gemma3" else _CHATML)
    rng = np.random.default_rng(7)
    shapes = dict(tiny_models.tensors(architecture))
    for name, shape in ({"output.weight": shapes["token_embd.weight"]} | shapes).items():
        values = rng.standard_normal(shape, np.float32)
        if name == "output.weight":
            values *= 0.01
            values[_LETTERS] *= 30
        elif name.endswith("ssm_a"):
            values = -np.exp(values - 4)  # A long memory.
        elif name.endswith("ssm_dt.bias"):
            values -= 2
        elif "norm" in name:
            values = (2 if "q_norm" in name else 1) + values / 10  # Sharp attention.
        elif len(shape) > 1:
            values *= shape[-1] ** -0.5
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer):
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    tokens = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    controls = ["<|im_start|>", "<|im_end|>"]
    controls += [f"<|unused{n}|>" for n in range(tiny_models.VOCABULARY - 259)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "~~", *controls])
    writer.add_token_merges(["~ ~"])  # llama.cpp insists on one.
    writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL] * len(controls))
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(258)
