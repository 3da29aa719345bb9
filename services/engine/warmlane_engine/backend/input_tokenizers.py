"""Tokenizes the inputs of an embedder or a reranker as its training did. Any thread may use these.

With `special`, a text gets the model's opening and closing tokens, and control tokens in it count.
"""

import tokenizers

from warmlane_common.errors import UserError, quote
from warmlane_engine.backend.model import TOKENIZER_KEY, Model


class OwnTokenizer:
    """The model's tokenizer.json, which our conversions carry."""

    def __init__(self, model: Model, definition: str) -> None:
        try:
            self._own = tokenizers.Tokenizer.from_str(definition).compile()
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(
                f"{model.path} has an invalid {TOKENIZER_KEY}: {quote(str(error))}."
            ) from error
        self.size: int = max(self._own.get_vocab().values(), default=0) + 1
        if self.size > model.vocabulary_size:
            raise UserError(f"{model.path} has a {TOKENIZER_KEY} with more ids than its weights.")

    def encode(self, text: str, special: bool = True) -> list[int]:
        return self._own.encode(
            text,
            add_special_tokens=special,
            encode_special_tokens=not special,
            padding=None,
            truncation=None,
        ).ids

    def decode(self, ids: list[int]) -> str:
        return self._own.decode(ids, skip_special_tokens=False)

    def token_texts(self, ids: list[int]) -> list[str]:
        return self._own.decode_tokens(ids)


class NativeTokenizer:
    def __init__(self, model: Model) -> None:
        self.vocabulary = model.vocabulary()
        self.size = self.vocabulary.size

    def encode(self, text: str, special: bool = True) -> list[int]:
        return self.vocabulary.encode(text, special)

    def decode(self, ids: list[int]) -> str:
        return self.vocabulary.decode(ids)

    def token_texts(self, ids: list[int]) -> list[str]:
        return self.vocabulary.token_texts(ids)


InputTokenizer = OwnTokenizer | NativeTokenizer


def input_tokenizer(model: Model) -> InputTokenizer:
    definition = model.metadata(TOKENIZER_KEY)
    return OwnTokenizer(model, definition) if definition else NativeTokenizer(model)
