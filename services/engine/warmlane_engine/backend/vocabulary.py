"""A model's tokenizer, as llama.cpp runs it. Any thread may use it."""

import codecs
import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import llama_cpp
from llguidance import LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_USER = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


class ControlToken(NamedTuple):
    id: int
    strips_left: bool = False
    strips_right: bool = False


class Vocabulary:
    def __init__(self, model: llama_cpp.llama_model_p, metadata: Callable[[str], str]) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self._vocab = vocab
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        bos = llama_cpp.llama_vocab_bos(vocab)
        self.bos_text = self._text(bos)
        self.eos_text = self._text(llama_cpp.llama_vocab_eos(vocab))
        self.leading_ids = [bos] if llama_cpp.llama_vocab_get_add_bos(vocab) and bos >= 0 else []
        self.end_ids = [i for i in range(self.size) if llama_cpp.llama_vocab_is_eog(vocab, i)]
        attributes = (llama_cpp.llama_vocab_get_attr(vocab, i) for i in range(self.size))
        special = {i: kind for i, kind in enumerate(attributes) if kind & (_CONTROL | _USER)}
        self.control_tokens = {
            text: ControlToken(
                id=i,
                strips_left=bool(kind & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
                strips_right=bool(kind & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
            )
            for i, kind in special.items()
            if kind & _CONTROL and (text := self._text(i))
        }
        self.control_texts = {token.id: text for text, token in self.control_tokens.items()}
        self.space_scheme = _space_scheme(metadata)
        # llama.cpp matches these wherever their text stands, even if it is told to match no others.
        self.user_ids = {self._text(i): i for i, kind in special.items() if kind & _USER}
        self.chat_template = metadata("tokenizer.chat_template") or None
        self.tool_use_template = metadata("tokenizer.chat_template.tool_use") or None

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Only with `special` does it add tokens such as BOS, and match control tokens."""
        data = text.encode()
        count = -(len(data) // 2 + 8)
        while True:  # Given too little room, llama.cpp answers with minus the room it needs.
            ids = (llama_cpp.llama_token * -count)()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), ids, len(ids), special, special
            )
            if count >= 0:
                return ids[:count]

    def piece(self, token_id: int) -> bytes:
        """The bytes of a token, which may be part of a character. Control tokens have none."""
        count = -64
        while True:
            buffer = ctypes.create_string_buffer(-count)
            count = llama_cpp.llama_token_to_piece(
                self._vocab, token_id, buffer, len(buffer), 0, False
            )
            if count >= 0:
                return buffer.raw[:count]

    def token_texts(self, ids: list[int]) -> list[str]:
        """A character that spans several tokens goes to the last of them."""
        pieces = self._pieces(ids)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        return [decoder.decode(pieces[i]) for i in ids]

    def decode(self, ids: list[int]) -> str:
        """With control tokens, and without the space that tokenizing puts before a run of text."""
        pieces = self._pieces(ids)
        parts = [pieces[i] for i in ids]
        for index in self._spaced_starts(ids):
            parts[index] = parts[index].removeprefix(b" ")
        return b"".join(parts).decode(errors="ignore")

    def for_grammars(self) -> LLTokenizer:
        """Slow to build, and must not be used once the model is freed."""
        return lltokenizer_from_vocab(self._vocab, eos_token=self.end_ids or None)

    def _pieces(self, ids: list[int]) -> dict[int, bytes]:
        return {i: self.control_texts.get(i, "").encode() or self.piece(i) for i in set(ids)}

    def _spaced_starts(self, ids: list[int]) -> list[int]:
        """Where the runs begin that were given a space, by llama.cpp or by `space_scheme`."""
        if self.space_scheme == "first":
            first = len(self.leading_ids) if ids[:1] == self.leading_ids else 0
            return [first] if first < len(ids) else []
        if self.space_scheme == "always":
            breaks = set(self.control_texts)
        elif self._adds_spaces:
            breaks = {*self.control_texts, *self.user_ids.values()}
        else:
            return []
        return [n for n, i in enumerate(ids) if i not in breaks and (not n or ids[n - 1] in breaks)]

    @functools.cached_property
    def _adds_spaces(self) -> bool:
        return b"".join(map(self.piece, self.encode("a"))) == b" a"

    def _text(self, token_id: int) -> str:
        if token_id < 0:
            return ""
        text: bytes = llama_cpp.llama_vocab_get_text(self._vocab, token_id)
        return text.decode(errors="replace")


def _space_scheme(metadata: Callable[[str], str]) -> str:
    """Which runs of text get a leading space if they lack one: "first", "always" or "never".

    llama.cpp ignores this key for SentencePiece: it puts a space before every run or none.
    """
    is_sentencepiece = metadata("tokenizer.ggml.model") == "llama"
    left_to_us = is_sentencepiece and metadata("tokenizer.ggml.add_space_prefix") == "false"
    return (left_to_us and metadata("tokenizer.ggml.metaspace.prepend_scheme")) or "never"
