"""Answers from a real vocabulary, with no model behind them."""

import numpy as np
import pytest

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.side_work import SideWork
from warmlane_engine.bills import Bill
from warmlane_engine.input.chats import Chats
from warmlane_engine.input.prepare import Preparer

END_ID, VOCABULARY_SIZE = 2, 49_152
# llguidance calls it for every token.
QUIET = pytest.mark.filterwarnings("ignore:llama_token_get_attr is deprecated")


def preparer_of(vocabulary, template=None):
    model = api.Model(name="chat", max_input_length=1000, max_total_tokens=1200)
    return Preparer(Chats(vocabulary, template), vocabulary, model)


def bill_for():
    return Bill(SideWork(), "lane")


async def prepare(preparer, request, bill=None, **submission):
    request = request if "messages" in request else {"prompt": "a"} | request
    return await preparer.prepare(Submission(request=request, **submission), bill or bill_for())


def run(answer, steps=1200, script=()):
    """Returns the tokens sent, and the last progress. The model writes `script`, and then noise."""
    tokens = []
    for step in range(steps):
        position = len(answer.sequence.tokens)
        logits = np.random.default_rng(position).random((1, VOCABULARY_SIZE), np.float32)
        logits[0, list(script[step : step + 1])] = 100
        answer.sequence.tokens += answer.consume(logits, draft=[])
        progress = answer.progress()
        tokens += progress.tokens
        if progress.HasField("end"):
            break
    return tokens, progress
