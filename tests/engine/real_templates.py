"""The chat templates and vocabularies that come with llama.cpp's source."""

from pathlib import Path

from warmlane_engine.backend.kernels.library import PINNED_BINDING
from warmlane_engine.backend.vocabulary import ControlToken

MODELS = Path(__file__).parents[2] / f".tools/models-{PINNED_BINDING}"
HARMONY = "openai-gpt-oss-120b"
GEMMA_4 = "google-gemma-4-31B-it"
QWEN_3 = "Qwen-Qwen3-0.6B"


def names():
    assert MODELS.exists(), "run `make tools`"
    return sorted(path.stem for path in MODELS.glob("templates/*.jinja"))


def source(name):
    return (MODELS / f"templates/{name}.jinja").read_text()


class Bytes:
    """A vocabulary with a token for each byte, so that an answer is split at every byte."""

    size, end_ids, leading_ids, space_scheme = 257, (256,), [], "never"
    bos_text, eos_text, tool_use_template = "", "</s>", None

    def __init__(self, template):
        self.chat_template, self.user_ids = template, {}
        self.control_tokens, self.control_texts = {"</s>": ControlToken(256)}, {256: "</s>"}

    def encode(self, text):
        return list(text.encode())

    def piece(self, token_id):
        return bytes([token_id])

    def token_texts(self, ids):
        return [b"".join(b"</s>" if i == 256 else bytes([i]) for i in ids).decode()]

    def for_grammars(self):
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_ForGrammars()), slices=[])


class _ForGrammars:
    bos_token_id, eos_token_id = None, 256
    tokens = (*(bytes([b]) for b in range(256)), b"\xff</s>")

    def __call__(self, text):
        return list(text)
