"""A prompt's tokens with their logprobs, which are gathered as the steps read it."""

import codecs

from warmlane.v1.inference_pb2 import Token
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.data.plan import Logits
from warmlane_engine.output.logprobs import add_logprobs, log_softmax


class PromptScores:
    def __init__(self, ids: list[int], alternatives: int, vocabulary: Vocabulary) -> None:
        self._ids = ids
        self._alternatives = alternatives
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self.tokens: list[Token] = []
        self._add_token()  # No logits predict the first.

    @property
    def complete(self) -> bool:
        return len(self.tokens) == len(self._ids)

    def add(self, rows: Logits) -> None:
        """Each row is the model's prediction of the next token that has no logprob yet."""
        for logits in rows:
            token = self._add_token()
            add_logprobs(token, log_softmax(logits), self._alternatives, self._vocabulary)

    def _add_token(self) -> Token:
        """Unlike an answer's, a prompt's control tokens are part of its text."""
        token_id, vocabulary = self._ids[len(self.tokens)], self._vocabulary
        control_text = vocabulary.control_texts.get(token_id, "")
        piece = control_text.encode() or vocabulary.piece(token_id)
        text = self._decoder.decode(piece)
        self.tokens.append(Token(id=token_id, text=text, piece=piece, control=bool(control_text)))
        return self.tokens[-1]
