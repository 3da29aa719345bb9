"""Reads an operator's prompts, as JSON Lines or plain lines. No message quotes a prompt."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from warmlane_bench.targets import Messages, Request, marked
from warmlane_common.errors import UserError, quote
from warmlane_common.files import parse_object, read_lines

MAX_FILE_BYTES = 64 * 2**20
ROLES = ("system", "user", "assistant")
MAX_TOKENS = 1_000_000
_FIELDS = "prompt", "messages", "max_new_tokens", "max_tokens"


def read_prompts(path: Path, tokens: int) -> list[Request]:
    """`tokens` is the answer's length where a line gives none."""
    lines = list(read_lines(path, MAX_FILE_BYTES))
    if not lines:
        raise UserError(f"{path} has no prompts.")
    looks_like_json = re.match(rb'(\[\s*)?\{\s*"', b"".join(line for _, line in lines[:3]))
    is_json = looks_like_json or path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    requests = []
    for number, line in lines:
        try:
            if b"\0" in line:
                raise UserError("it has a NUL byte. Save the file as UTF-8 text.")
            plain = Request([{"role": "user", "content": line.decode()}], tokens)
            requests.append(_parse(line, tokens) if is_json else plain)
        except UserError as error:
            raise UserError(f"{path}: line {number}: {error}") from None
    return requests


def cycled(requests: Sequence[Request]) -> Iterator[Request]:
    """Cycles through the requests. A repeat numbers its last turn, so that turn is not cached."""
    yield from requests
    for number in itertools.count(2):
        yield from (marked(request, f"{number}. ", turn=-1) for request in requests)


def _parse(line: bytes, tokens: int) -> Request:
    fields = parse_object(line)
    for name in fields.keys() - _FIELDS:
        if nearest := difflib.get_close_matches(name[:40].lower(), _FIELDS, 1, cutoff=0.9):
            raise UserError(f"{quote(name, 40)} is not a field. Did you mean {nearest[0]}?")
    tokens = fields.get("max_new_tokens", fields.get("max_tokens", tokens))
    if type(tokens) not in (int, float) or not 1 <= tokens <= MAX_TOKENS or tokens % 1:
        raise UserError(f"max_new_tokens should be a whole number from 1 to {MAX_TOKENS:,}.")
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if bool(prompt) == bool(messages):
        raise UserError("set either prompt or messages.")
    return Request(_text(prompt, "prompt") if prompt else _chat(messages), int(tokens))


def _chat(messages: Any) -> Messages:
    if not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise UserError('messages should be a list of {"role", "content"} objects.')
    chat = []
    for index, turn in enumerate(messages):
        if turn.get("role") not in ROLES:
            raise UserError(f"messages[{index}].role must be one of {', '.join(ROLES)}.")
        content = _text(turn.get("content"), f"messages[{index}].content")
        chat.append({"role": turn["role"], "content": content})
    return chat


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{name} should be a string.")
    if re.search("[\ud800-\udfff]", value):
        raise UserError(f"{name} has half of a surrogate pair.")
    return value
