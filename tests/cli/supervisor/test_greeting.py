import json
import re

from warmlane.v1.inference_pb2 import RerankRequest
from warmlane_cli.supervisor.greeting import compose
from warmlane_common.config.schema import Config


def test_a_stack_of_rerankers_is_shown_how_to_rerank():
    text = compose(Config.model_construct(), "127.0.0.1:1", "127.0.0.1:2", "rerank")
    requests = re.findall(r"-d '(.*)' .*(/Rerank|/v1/rerank)\n", text)
    assert [len(RerankRequest(**json.loads(body)).documents) for body, _ in requests] == [2, 2]
