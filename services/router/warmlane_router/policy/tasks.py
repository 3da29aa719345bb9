"""The kinds of model, and which kind each request needs."""

import typing
from typing import Literal

from warmlane.v1 import inference_pb2 as api
from warmlane_common.requests import Request

Task = Literal["generate", "embed", "rerank"]
TASKS: tuple[Task, ...] = typing.get_args(Task)


def task_of(model: api.Model) -> Task:
    if model.reranks:
        return "rerank"
    return "embed" if model.embedding_dimensions else "generate"


def task_for(request: Request) -> Task:
    if isinstance(request, api.RerankRequest):
        return "rerank"
    return "embed" if isinstance(request, api.EmbedRequest) else "generate"
