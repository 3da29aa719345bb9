"""Tokenizes an embedding model's inputs as its training did. Any thread may use these.

Each input gets the model's opening and closing tokens, and control tokens in it count.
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
        if max(self._own.get_vocab().values(), default=0) >= model.vocabulary_size:
            raise UserError(f"{model.path} has a {TOKENIZER_KEY} with more ids than its weights.")

    def encode(self, text: str) -> list[int]:
        return self._own.encode(text, padding=None, truncation=None).ids

    def token_texts(self, ids: list[int]) -> list[str]:
        return self._own.decode_tokens(ids)


class NativeTokenizer:
    def __init__(self, model: Model) -> None:
        self._vocabulary = model.vocabulary()

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, special=True)

    def token_texts(self, ids: list[int]) -> list[str]:
        return self._vocabulary.token_texts(ids)


def input_tokenizer(model: Model) -> OwnTokenizer | NativeTokenizer:
    definition = model.metadata(TOKENIZER_KEY)
    return OwnTokenizer(model, definition) if definition else NativeTokenizer(model)
