"""Refuses a request that is meant for another kind of model."""

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import Model
from warmlane_common.errors import invalid
from warmlane_engine.limits import Task

_KINDS: dict[Task, str] = {
    "generate": "generates text",
    "embed": "is an embedding model",
    "rerank": "is a reranking model",
}
_REFUSALS: dict[Task, str] = {
    "generate": "cannot generate text. Name a model that does.",
    "embed": "cannot embed text. Name a model that is listed with embedding_dimensions.",
    "rerank": "cannot rerank documents. Name a model that is listed with reranks.",
}


def check_task(submission: Submission, model: Model) -> None:
    own = _task(embeds=model.embedding_dimensions > 0, reranks=model.reranks)
    wanted = _task(embeds=submission.HasField("embed"), reranks=submission.HasField("rerank"))
    if wanted != own:
        raise invalid(f'model "{model.name}" {_KINDS[own]}, and {_REFUSALS[wanted]}')


def _task(embeds: bool, reranks: bool) -> Task:
    return "rerank" if reranks else "embed" if embeds else "generate"
