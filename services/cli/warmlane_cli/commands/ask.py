"""Commands that call a running router."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warmlane_common.rpc.addresses import DEFAULT_ADDRESS

Address = Annotated[
    str, Option(metavar="HOST:PORT", envvar="WARMLANE_ADDRESS", help="The router to call.")
]
Tls = Annotated[
    bool, Option("--tls", envvar="WARMLANE_TLS", help="Use TLS, with the system's authorities.")
]
CaFile = Annotated[
    Path | None,
    Option(metavar="FILE", envvar="WARMLANE_CA_FILE", help="Use TLS, with those in a PEM file."),
]
ModelName = Annotated[str, Option(metavar="NAME", help="Which model, if not the default one.")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system message.")]
MaxNewTokens = Annotated[
    int | None, Option(metavar="N", max=2**31 - 1, min=1, help="[default: as many as fit]")
]
Temperature = Annotated[float | None, Option(help="0 is greedy. [default: 0.7]")]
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
    from warmlane_cli.commands.terminal import connect, opening, print_answer, read_stdin
    from warmlane_common.rpc.router_address import RouterAddress

    schema_text, grammar_text = _read_constraint(json_schema), _read_constraint(grammar)
    text = read_stdin() if text == "-" else text
    with connect(RouterAddress(address, tls, ca_file)) as client:
        print_answer(
            client.stream(
                model=model,
                prompt=(system or "") + text if raw else "",
                messages=[] if raw else [*opening(system), {"role": "user", "content": text}],
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                seed=seed,
                stop=stop or [],
                json_schema=schema_text,
                regex=regex,
                grammar=grammar_text,
            )
        )


def _read_constraint(path: Path | None) -> str:
    from warmlane_common.errors import UserError
    from warmlane_common.files import read_text

    text = read_text(path) if path else ""
    if path and not text.strip():  # It would pass for no constraint at all.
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
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, and Ctrl-D leaves.

    The key is WARMLANE_API_KEY.
    """
    from warmlane.client import WarmlaneError
    from warmlane_cli.commands.terminal import connect, opening, print_answer, read_turns
    from warmlane_common.rpc.router_address import RouterAddress

    messages = opening(system)
    with connect(RouterAddress(address, tls, ca_file)) as client:
        # Fails now, and not after the first question has been typed.
        client.tokenize(model=model, prompt="Hello")
        for text in read_turns():
            question = {"role": "user", "content": text}
            chunks = client.stream(
                model=model,
                messages=[*messages, question],
                truncate=True,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                seed=seed,
            )
            try:
                messages += [question, {"role": "assistant", "content": print_answer(chunks)}]
            except KeyboardInterrupt:
                chunks.close()
            except WarmlaneError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"error: {error}", file=sys.stderr)
