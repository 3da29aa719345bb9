"""Plain HTTP requests, for what no official client would send."""

import contextlib
import http.client
import json
from typing import NamedTuple

from tests.processes import Service


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def begin(address, path, body=None, headers=None, tls=None):
    """Sends a request, and returns its connection. A dict goes as JSON."""
    if tls:
        connection = http.client.HTTPSConnection(address, timeout=60, context=tls)
    else:
        connection = http.client.HTTPConnection(address, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def send(address, path, body=None, headers=None, tls=None):
    with contextlib.closing(begin(address, path, body, headers, tls)) as connection:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def events(body):
    """The data of each server-sent event."""
    *frames, rest = body.decode().split("\n\n")
    assert not rest and all(frame.startswith("data: ") for frame in frames)
    return [frame[6:] if frame.endswith("[DONE]") else json.loads(frame[6:]) for frame in frames]


class Gateway(Service):
    def __init__(self, folder, *arguments, **options):
        super().__init__(folder, "gateway", *arguments, **options)

    def __enter__(self):
        try:
            self.wait_for(lambda: self.logs("gateway listening"))
        except BaseException:
            self.__exit__()
            raise
        return self
