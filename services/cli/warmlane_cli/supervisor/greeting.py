"""What `up` prints once it serves."""

import json

from warmlane_common.config.schema import Config
from warmlane_common.rpc.addresses import socket_path
from warmlane_engine.limits import Task

QUESTION = "Why is the sky blue?"


def compose(config: Config, address: str, http_address: str | None, task: Task | None) -> str:
    """The examples are for `task`, or else a chat."""
    chat = {"messages": [{"role": "user", "content": QUESTION}]}
    method, request = "GenerateStream", json.dumps(chat | {"max_new_tokens": 64})
    path, body = "chat/completions", json.dumps(chat | {"max_tokens": 64})
    if task == "embed":
        method, request = "Embed", json.dumps({"inputs": [QUESTION]})
        path, body = "embeddings", json.dumps({"input": QUESTION})
    elif task == "rerank":
        documents = ["Grass is green.", "Air scatters blue light the most."]
        request = body = json.dumps({"query": QUESTION, "documents": documents})
        method, path = "Rerank", "rerank"
    key = '-H "authorization: Bearer $KEY" ' if config.tenants else ""
    # The example cannot verify the certificate: its authority and host name are unknown here.
    secure = config.tls and not socket_path(address)
    over, mode = (" with TLS", "-insecure") if secure else ("", "-plaintext")
    text = (
        f"\nServing on {address}{over}. Try:\n\n"
        f"  grpcurl {mode} {key}-d '{request}' "
        f"{address} warmlane.v1.InferenceService/{method}\n"
    )
    if not http_address:
        return text
    scheme, curl = ("https", "curl --insecure") if config.tls else ("http", "curl")
    url = f"{scheme}://{http_address}"
    return (
        f"{text}\nThe APIs of TGI and OpenAI are at {url}. Try:\n\n"
        f"  {curl} {key}-d '{body}' {url}/v1/{path}\n"
    )
