"""Checks that a converted vocabulary gives the same ids as the model's own tokenizer."""

import random
import unicodedata
from collections.abc import Callable
from pathlib import Path

from warmlane_common.errors import quote
from warmlane_engine.backend.model import Model
from warmlane_engine.input.tokenizer import Tokenizer
from warmlane_engine.models.conversion.checkpoint import Checkpoint
from warmlane_engine.models.conversion.tokens import BpeTokens, Dialect

# Known pre-tokenizers or normalizers disagree on each of these texts.
_PROBES = (
    "Hello world",
    " A leading space, and a trailing one ",
    "I'm sure they'll say it's JOHN'S, but WE'VE said we'd not. 'Tis rock'n'roll.",
    "1 22 333 4444 55555 1234567890 3.14159 1,000,000 2024-01-31 x86_64 v1.2.3 42nd",
    "one  two   three    four\ttab\t\ttabs \t mixed        eight",
    "line\nline\n\nparagraph\r\nwindows \n spaced \n\n\n  indented\n",
    'def f(x):\n    return {"a": [x**2, -x]}  # why?!\n\n\nclass HTTPServerError: ...\n',
    "camelCaseName snake_case_name (parens) <b>tag</b> a/b//c $9.99 100% ====== ...\n/path",
    "https://example.com/a?b=c&d=e#f user@example.com",
    "Größe naïve café cafe\u0301 señor Ærø İstanbul “quoted” — dash… ½ ﬁ x²",
    "Привет, мир! Καλημέρα. שלום مرحبا ١٢٣",
    "你好，世界。日本語のテキスト 한국어 문장 123个",  # noqa: RUF001
    "नमस्ते दुनिया สวัสดี",
    "🙂 emoji🚀🚀 👩‍💻 \u00a0no-break",
)
_RANDOM_PROBES = 40
_TOKENS_PER_PROBE = 50


def matching_dialect(
    checkpoint: Checkpoint, tokens: BpeTokens, size: int, write: Callable[[Dialect], Path]
) -> Dialect:
    """Returns the first dialect that agrees on every probe, or refuses the checkpoint.

    `write` makes a GGUF file without weights. It is read just as an engine would read it.
    """
    expected = {probe: tokens.encode(probe) for probe in _probes(tokens, size)}
    failures: list[list[str]] = []
    for dialect in tokens.dialects():
        with Model(write(dialect), load="vocabulary") as model:
            vocabulary = model.vocabulary()
            tokenizer = Tokenizer(vocabulary)
            wrong = [text for text, ids in expected.items() if tokenizer.encode_raw(text) != ids]
        if unknown := set(tokens.special.end_ids) - set(vocabulary.end_ids):
            raise checkpoint.refusal(f"llama.cpp would not stop at its end token {min(unknown)}")
        if not wrong:
            return dialect
        failures.append(wrong)
    example = quote(min(failures, key=len)[0], limit=40)
    raise checkpoint.refusal(f"its token ids would differ from its own tokenizer's, for {example}")


def _probes(tokens: BpeTokens, size: int) -> list[str]:
    # llama.cpp's BPE cannot compose a letter and its accent, as Qwen's tokenizer does first.
    # Nearly all text is composed already, so that difference is no reason to refuse a model.
    probes = [unicodedata.normalize("NFC", text) if tokens.composes else text for text in _PROBES]
    probes += [
        f"Before{token}after {token} spaced\n{token}\n{token}{token}" for token in tokens.added
    ]
    # The model's own tokens, run together, reach merges that no fixed text does. They are kept to
    # ASCII because the two libraries know different versions of Unicode.
    draw = random.Random(0)
    for _ in range(_RANDOM_PROBES):
        pieces = [tokens.decode(draw.randrange(size)) for _ in range(_TOKENS_PER_PROBE)]
        probes.append("Text" + "".join(p for p in pieces if p.isascii() and p.isprintable()))
    return probes
