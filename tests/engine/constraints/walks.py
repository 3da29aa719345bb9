"""Grammars over a vocabulary of bytes, with no trial process."""

import random

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from warmlane_engine.constraints import trial
from warmlane_engine.constraints.translation import Source, translate

_TOKENIZER = LLTokenizer(TokenizerWrapper(trial._Bytes("", 0)), slices=[])
_END = 256


class Language:
    def __init__(self, syntax, text):
        grammar, self.unenforced = translate(Source(syntax, syntax, text))
        self._matcher = LLMatcher(_TOKENIZER, grammar, log_level=0, limits=trial.LIMITS)
        assert not self._matcher.is_error(), self._matcher.get_error()
        assert not self._matcher.get_grammar_warnings()

    def __contains__(self, text):
        matcher, data = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    def walks(self, count):
        """Random texts. Bytes that close something are favoured, so that the texts end."""
        for seed in range(count):
            chance, matcher, text = random.Random(seed), self._matcher.deep_copy(), []
            while not matcher.is_stopped():
                allowed = [n for n, bias in enumerate(matcher.compute_logit_bias()) if bias]
                assert not matcher.is_error() and len(text) < 20_000, bytes(text)
                closing = [n for n in allowed if n in (*b'"]},@/z', _END)]
                token = chance.choice(closing if closing and chance.random() < 0.4 else allowed)
                matcher.consume_token(token)
                text += [token] * (token != _END)
            yield bytes(text).decode()
