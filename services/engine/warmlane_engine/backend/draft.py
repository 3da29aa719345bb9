"""Checks that one model can draft for another."""

import llama_cpp

from warmlane_common.errors import UserError, quote
from warmlane_engine.backend.model import Model

_MOST_SPARE_IDS = 512  # The sizes of a family's vocabularies differ in their padding.


def check_vocabularies(model: Model, draft: Model) -> None:
    sizes = model.vocabulary_size, draft.vocabulary_size
    fault = f"has {sizes[1]:,} tokens, and its model {sizes[0]:,}"
    if abs(sizes[0] - sizes[1]) <= _MOST_SPARE_IDS:
        vocabs = [llama_cpp.llama_model_get_vocab(each.handle) for each in (model, draft)]
        assert vocabs[0] is not None and vocabs[1] is not None
        # A sample will do, since a token that differs only makes for a wrong guess.
        for token_id in range(300, min(sizes) - 1000, 97):
            ours, theirs = (llama_cpp.llama_vocab_get_text(v, token_id) for v in vocabs if v)
            if ours != theirs:
                texts = [quote(text.decode(errors="replace")) for text in (theirs, ours)]
                fault = f"has {texts[0]} as token {token_id}, and its model {texts[1]}"
                break
        else:
            return
    raise UserError(f"the draft model {fault}. It needs the same vocabulary.")
