"""A model's tokenizer, as llama.cpp runs it. Safe to call from any thread."""

import ctypes

import llama_cpp
from llguidance import LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from warmlane_engine.input.tokenizer import ControlToken

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class Vocabulary:
    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self._vocab = vocab
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        bos = llama_cpp.llama_vocab_bos(vocab)
        self.bos_text = self._text(bos)
        self.eos_text = self._text(llama_cpp.llama_vocab_eos(vocab))
        self.leading_ids = [bos] if llama_cpp.llama_vocab_get_add_bos(vocab) and bos >= 0 else []
        self.end_ids = [i for i in range(self.size) if llama_cpp.llama_vocab_is_eog(vocab, i)]
        self.control_tokens = {
            text: ControlToken(
                id=i,
                strips_left=bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
                strips_right=bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
            )
            for i in range(self.size)
            if (attributes := llama_cpp.llama_vocab_get_attr(vocab, i)) & _CONTROL
            and (text := self._text(i))
        }
        self.control_texts = {token.id: text for text, token in self.control_tokens.items()}
        self.space_scheme = _space_scheme(model)
        template = llama_cpp.llama_model_chat_template(model, None)
        self.chat_template = template.decode(errors="replace") if template else None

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

    def for_grammars(self) -> LLTokenizer:
        """Slow to build, and must not be used once the model is freed."""
        return lltokenizer_from_vocab(self._vocab, eos_token=self.end_ids or None)

    def _text(self, token_id: int) -> str:
        if token_id < 0:
            return ""
        text: bytes = llama_cpp.llama_vocab_get_text(self._vocab, token_id)
        return text.decode(errors="replace")


def _space_scheme(model: llama_cpp.llama_model_p) -> str:
    """llama.cpp ignores this key for SentencePiece: it puts a space before every run or none."""

    def read(key: str) -> str:
        buffer = ctypes.create_string_buffer(16)
        llama_cpp.llama_model_meta_val_str(model, f"tokenizer.ggml.{key}".encode(), buffer, 16)
        return buffer.value.decode(errors="replace")

    left_to_us = read("model") == "llama" and read("add_space_prefix") == "false"
    return (left_to_us and read("metaspace.prepend_scheme")) or "never"
