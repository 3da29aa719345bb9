"""What callers of Ollama, LiteLLM and llama-server count on."""

import contextlib
import http.client

from tests.chats import ask
from tests.web import send
from warmlane.client import Client

KEY = {"Authorization": "Bearer migrant-key"}
CHAT = {"messages": ask("Hi"), "max_tokens": 1}
PAGE = {"Origin": "https://app.example.com"}


def test_a_name_may_have_a_colon_and_a_slash_and_max_tokens_is_clamped(connect):
    with connect("migrant-key") as api:
        assert api.models.retrieve("hf.co/smol:135m").id == "hf.co/smol:135m"
        options = {"max_tokens": 100_000, "extra_body": {"ignore_eos": True}, "stop": ""}
        done = api.chat.completions.create(model="hf.co/smol:135m", messages=ask("Hi"), **options)
    assert (done.usage.completion_tokens, done.choices[0].finish_reason) == (40, "length")


def test_the_tenants_system_prompt_goes_before_the_callers_own(served):
    with Client(served.address, "migrant-key") as client:
        ids = client.tokenize(messages=[{"role": "system", "content": "Mine."}, *ask("Hi")])
        assert "system\nBe brief.\n\nMine.<|im_end|>" in client.detokenize(ids)


def test_the_callers_own_request_id_is_logged_if_it_looks_like_one(served):
    def logged(own_id, body, event):
        reply = send(served.http, "/v1/chat/completions", body, KEY | {"X-Request-ID": own_id})
        ours = reply.headers["x-request-id"]
        (line,) = served.wait_for(lambda: served.logs(event, request_id=ours))
        return line.get("caller_request_id")

    assert logged("job-7/2", CHAT, "request finished") == "job-7/2"
    assert logged("job-8", {}, "request refused") == "job-8"
    assert logged("tell me a secret", CHAT, "request finished") is None


def test_only_a_listed_origin_may_read_responses(served):
    with contextlib.closing(http.client.HTTPConnection(served.http)) as connection:
        connection.request("OPTIONS", "/v1/chat/completions", headers=PAGE)
        preflight = connection.getresponse()
    assert preflight.status == 204
    assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]

    def allowed(body, headers):
        reply = send(served.http, "/v1/chat/completions", body, headers)
        return reply.status, reply.headers["Access-Control-Allow-Origin"]

    assert allowed(CHAT | {"stream": True}, KEY | PAGE) == (200, PAGE["Origin"])
    assert allowed(CHAT, PAGE) == (401, PAGE["Origin"])
    assert allowed(CHAT, KEY | {"Origin": "https://other.example.com"}) == (200, None)
