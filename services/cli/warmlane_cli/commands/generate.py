"""`warmlane generate` and `warmlane chat`."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from warmlane_cli.commands.connection import Address, CaFile, ModelName, Tls, connect
from warmlane_common.errors import UserError
from warmlane_common.files import decode, read_text
from warmlane_common.rpc.addresses import DEFAULT_ADDRESS
from warmlane_common.rpc.router_address import RouterAddress

if TYPE_CHECKING:
    from warmlane.v1.inference_pb2 import Finish, GenerateStreamResponse

System = Annotated[str | None, Option(metavar="TEXT", help="A system message.")]
MaxNewTokens = Annotated[
    int | None, Option(metavar="N", max=2**31 - 1, min=1, help="[default: as many as fit]")
]
Temperature = Annotated[float | None, Option(help="0 is greedy. [default: 0.7]")]
Effort = Annotated[
    str, Option(metavar="LEVEL", help="none, low, medium or high. [default: the model's]")
]
Seed = Annotated[int | None, Option(metavar="N", min=0, max=2**64 - 1, help="[default: random]")]


def generate(
    text: Annotated[str, Argument(help="What to ask, or - to read it from stdin.")],
    address: Address = DEFAULT_ADDRESS,
    tls: Tls = False,
    ca_file: CaFile = None,
    model: ModelName = "",
    system: System = None,
    raw: Annotated[bool, Option("--raw", help="Continue TEXT, with no chat template.")] = False,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    reasoning_effort: Effort = "",
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="Repeatable.")] = None,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Hold the answer to a JSON Schema.")
    ] = None,
    regex: Annotated[str, Option(metavar="PATTERN", help="Hold the answer to a regex.")] = "",
    grammar: Annotated[
        Path | None, Option(metavar="FILE", help="Hold the answer to a Lark or GBNF grammar.")
    ] = None,
) -> None:
    """Stream one answer, then show its speed. The key is WARMLANE_API_KEY."""
    schema_text, grammar_text = _read_constraint(json_schema), _read_constraint(grammar)
    with connect(RouterAddress(address, tls, ca_file)) as client:
        if text == "-":
            text = decode(sys.stdin.read().encode())  # Drops a BOM.
        _print_answer(
            client.stream(
                model=model,
                prompt=(system or "") + text if raw else "",
                messages=[] if raw else [*_opening(system), {"role": "user", "content": text}],
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                seed=seed,
                reasoning_effort=reasoning_effort,
                stop=stop or [],
                json_schema=schema_text,
                regex=regex,
                grammar=grammar_text,
            )
        )


def _read_constraint(path: Path | None) -> str:
    text = read_text(path) if path else ""
    if path and not text.strip():  # The router would take an empty one as no constraint.
        raise UserError(f"{path} is empty.")
    return text


def chat(
    address: Address = DEFAULT_ADDRESS,
    tls: Tls = False,
    ca_file: CaFile = None,
    model: ModelName = "",
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    reasoning_effort: Effort = "",
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, and Ctrl-D leaves.

    The key is WARMLANE_API_KEY.
    """
    from warmlane.client import WarmlaneError

    messages = _opening(system)
    with connect(RouterAddress(address, tls, ca_file)) as client:
        # Report a wrong address, key or model before the user has typed a question.
        client.tokenize(model=model, prompt="Hello")
        for text in _read_turns():
            question = {"role": "user", "content": text}
            chunks = client.stream(
                model=model,
                messages=[*messages, question],
                truncate=True,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                seed=seed,
                reasoning_effort=reasoning_effort,
            )
            try:
                messages += [question, {"role": "assistant", "content": _print_answer(chunks)}]
            except KeyboardInterrupt:
                chunks.close()
            except WarmlaneError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"error: {error}", file=sys.stderr)


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _read_turns() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - importing it gives input() its line editing.
    with contextlib.suppress(EOFError):
        while True:
            if text := input("> " if sys.stdin.isatty() else "").strip():
                yield text


def _print_answer(chunks: Iterable["GenerateStreamResponse"]) -> str:
    """Streams the answer to stdout, and its reasoning and speed to stderr. Returns its text."""
    from rich.console import Console

    parts, console, is_reasoning = [], Console(stderr=True, highlight=False, soft_wrap=True), False
    try:
        for chunk in chunks:
            if chunk.reasoning or (is_reasoning and chunk.text):
                console.out(chunk.reasoning, style="dim", end="\n\n" if chunk.text else "")
                is_reasoning = not chunk.text
            parts.append(chunk.text)
            print(chunk.text, end="", flush=True)
    finally:
        if parts:
            print(flush=True)
    console.print(_summary(chunk.finish), style="dim")
    return "".join(parts)


def _summary(finish: "Finish") -> str:
    from warmlane.v1.inference_pb2 import FinishReason

    tokens = finish.usage.generated_tokens
    first = finish.timings.first_token.ToTimedelta().total_seconds()
    total = finish.timings.total.ToTimedelta().total_seconds()
    reason = FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_")
    return (
        f"{tokens} tokens at {tokens / total:.1f} tokens/s, the first after {first:.2f} s "
        f"({reason.lower().replace('_', ' ')})"
    )
