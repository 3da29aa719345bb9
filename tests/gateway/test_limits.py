import contextlib
import gzip
import json
import zlib

import grpc
import pytest

from warmlane.client import WarmlaneError
from warmlane_common.dialects import errors
from warmlane_gateway import codec
from warmlane_gateway.allowances import MEMORY_BYTES, Allowances


def fill(allowance):
    with pytest.raises(errors.HttpError) as refusal:
        while True:
            allowance.hold(2**20)
    assert refusal.value.status == 429
    return allowance.held_bytes


def test_each_key_leaves_as_much_memory_free_as_it_holds():
    allowances = Allowances()
    for _ in range(2):  # All of it comes back.
        with contextlib.ExitStack() as scope:
            held = [fill(scope.enter_context(allowances.open(key))) for key in "aabc"]
        assert held == [MEMORY_BYTES // 2, 0, MEMORY_BYTES // 4, MEMORY_BYTES // 8]


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("gzip", lambda data: gzip.compress(data[:1]) + gzip.compress(data[1:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ],
)
def test_a_body_is_inflated_only_up_to_the_limit(name, compress):
    assert codec.inflate(compress(b"{}"), name) == b"{}"
    with pytest.raises(errors.HttpError, match="413"):
        codec.inflate(compress(bytes(2 * codec.MAX_BODY_BYTES)), name)


def test_a_response_is_built_only_as_fast_as_it_is_read():
    numbers = iter(range(10**5))
    pieces = codec.encode(lambda: {"a": iter([]), "data": ({"n": n} for n in numbers), "z": [1]})
    first = next(pieces)
    assert numbers.__length_hint__() > 50_000
    whole = json.loads(first + b"".join(pieces))
    assert whole == {"a": [], "data": [{"n": n} for n in range(10**5)], "z": [1]}


@pytest.mark.parametrize(
    ("code", "reason", "limit", "choices", "retries"),
    [
        ("INTERNAL", "REQUEST_KILLS_ENGINES", 0, 1, False),
        ("INVALID_ARGUMENT", "PROMPT_TOO_LONG", 0, 1, False),
        ("RESOURCE_EXHAUSTED", "REQUEST_RATE_LIMIT", 2, 3, False),
        ("RESOURCE_EXHAUSTED", "STREAM_LIMIT", 3, 3, True),
        ("UNAVAILABLE", "NO_ENGINE", 0, 3, True),
    ],
)
def test_only_a_request_that_could_succeed_is_worth_retrying(code, reason, limit, choices, retries):
    error = WarmlaneError("", grpc.StatusCode[code], reason, limit=limit)
    headers = errors.from_router(error, choices).headers
    assert headers.get("x-should-retry") == (None if retries else "false")
