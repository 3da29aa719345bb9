"""Reads what the product offers today, without knowing which module holds what.

Each reader returns names with their members: a command with its flags, a metric with its labels.
The file `KIND.toml` beside this one has the same for everything that has been released.
"""

import ast
import contextlib
import importlib
import inspect
import pkgutil
import re
import tomllib
import typing
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import pydantic
import typer

from tests.processes import Service, free_address
from tests.valkey import Valkey
from tests.web import Gateway, send
from warmlane import client as client_module

FOLDER = Path(__file__).parent
_LOGGING_SERVICES = "batch", "cli", "common", "engine", "gateway", "router", "warmer"
_LOG_LEVELS = "info", "warning", "error", "exception"


def released(kind):
    return tomllib.loads((FOLDER / f"{kind}.toml").read_text())


def commands():
    """Each command, with its flags, its arguments and the variables that stand in for flags."""
    [script] = metadata.distribution("warmlane").entry_points.select(name="warmlane")
    module = importlib.import_module(script.module)
    [app] = (value for value in vars(module).values() if isinstance(value, typer.Typer))
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        options = [p for p in command.params if p.param_type_name == "option" and not p.hidden]
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        found[name] = [f"argument {number}" for number, _ in enumerate(arguments, 1)]
        found[name] += [flag for option in options for flag in option.opts + option.secondary_opts]
        found[name] += [f"${option.envvar}" for option in options if option.envvar]
    return found


def config():
    """Each table of the config file, with its keys."""
    package = importlib.import_module("warmlane_common")
    modules = pkgutil.walk_packages(package.__path__, "warmlane_common.")
    [root] = {getattr(importlib.import_module(m.name), "Config", None) for m in modules} - {None}
    return dict(_tables(root, ""))


def _tables(annotation, path):
    if typing.get_origin(annotation) is dict:
        yield from _tables(typing.get_args(annotation)[1], f"{path}.NAME")
    elif inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
        yield path or "top level", list(fields)
        for key, field in fields.items():
            yield from _tables(field.annotation, f"{path}.{key}" if path else key)
    else:
        for alternative in typing.get_args(annotation):
            yield from _tables(alternative, path)


def client():
    """Each public name of `warmlane.client` with its members, and each function's signature."""
    found = {}
    for name in client_module.__all__:
        value = getattr(client_module, name)
        if typing.is_typeddict(value):
            found[name] = list(value.__annotations__)
            continue
        if inspect.isfunction(value):
            found[name] = _signature(value)
            continue
        found[name] = list(vars(value("", None))) if issubclass(value, Exception) else []
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if member.endswith("__") or not member.startswith("_"):
                found[name].append(member)
                found[f"{name}.{member}"] = _signature(method)
    return found


def _signature(method):
    """The shortest valid use comes first, so that a new required parameter counts as a removal."""
    parameters = [p for p in inspect.signature(method).parameters.values() if p.name != "self"]
    hints = typing.get_type_hints(method)
    is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = ", ".join(p.name for p in named if p.default is p.empty)
    parts = [f"{'async ' * is_async}def({required})"]
    for position, p in enumerate(named, 1):
        place = "" if p.kind is p.KEYWORD_ONLY else f"{position}: "
        parts.append(place + p.name + ("" if p.default is p.empty else f"={p.default!r}"))
    for p in parameters:
        if p.kind is p.VAR_KEYWORD:
            parts.append(f"**{typing.get_args(hints[p.name])[0].__name__}")
    if not method.__name__.endswith("__"):
        parts.append("-> " + re.sub(r"(\w+\.)+", "", inspect.formatannotation(hints["return"])))
    return parts


def logs():
    """Each log event in the source, with the fields that its log statements name."""
    found = defaultdict(set)
    for service in _LOGGING_SERVICES:
        for path in Path(*importlib.import_module(f"warmlane_{service}").__path__).rglob("*.py"):
            for event, fields in _log_statements(ast.parse(path.read_text())):
                found[event] |= fields
    return {event: sorted(found[event]) for event in sorted(found)}


def _log_statements(module):
    assigned = {
        ast.unparse(node.targets[0]): node.value
        for node in ast.walk(module)
        if isinstance(node, ast.Assign)
    }

    def alternatives(node):
        """Sees through `event = "a" if x else "b"`, and the same for the level."""
        node = assigned.get(node.id, node) if isinstance(node, ast.Name) else node
        return [node.body, node.orelse] if isinstance(node, ast.IfExp) else [node]

    for node in ast.walk(module):
        if not (isinstance(node, ast.Call) and node.args):
            continue
        if any(
            getattr(function, "attr", "") in _LOG_LEVELS for function in alternatives(node.func)
        ):
            for event in alternatives(node.args[0]):
                if isinstance(event, ast.Constant | ast.JoinedStr):
                    parts = getattr(event, "values", [event])
                    name = "".join(p.value if isinstance(p, ast.Constant) else "*" for p in parts)
                    yield name, {keyword.arg for keyword in node.keywords if keyword.arg}


@contextlib.contextmanager
def serving(folder, model_path):
    """Yields the addresses of a gateway and of the metrics of a router that has given an answer."""
    engine, metrics = f"unix:{folder}/engine.sock", free_address()
    host, port = metrics.split(":")
    env = {
        "OTEL_METRICS_EXPORTER": "prometheus",
        "OTEL_EXPORTER_PROMETHEUS_HOST": host,
        "OTEL_EXPORTER_PROMETHEUS_PORT": port,
    }
    model = f"--model={model_path}"
    small = "--threads=1", "--max-batch-total-tokens=256"
    valkey = Valkey(folder / "valkey")
    # The warmer's gauge exists as soon as the router has its address, so none is started.
    peers = f"--engine={engine}", f"--valkey={valkey.url}", f"--warmer=unix:{folder}/warmer.sock"
    with (
        valkey,
        Service(folder / "engine", "engine", model, *small, address=engine),
        Service(folder / "router", "router", model, *peers, env=env) as router,
        Gateway(folder / "gateway", f"--router={router.address}") as gateway,
    ):
        with client_module.Client(router.wait_until_serving().address) as caller:
            caller.generate(prompt="Hi", max_new_tokens=2, ignore_eos=True)
        router.wait_for(lambda: router.logs("request finished"))
        router.wait_for(lambda: send(gateway.address, "/health").status == 200)
        yield gateway.address, metrics


def routes(address):
    """Each path that the gateway serves, with its methods. Its 404 names the paths to try."""
    advertised = re.findall(r"(?<= )/[\w/]*", send(address, "/none").body.decode())
    found = {}
    for path in dict.fromkeys([*released("routes"), *advertised]):
        bodies = {"GET": None, "POST": {}}
        replies = {m: send(address, path.format(name="default"), b) for m, b in bodies.items()}
        if methods := [m for m, reply in replies.items() if reply.status not in (404, 405)]:
            found[path] = methods
    return found


def metrics(address):
    """Each of our metrics as Prometheus sees it, with its type and its labels."""
    page = send(address, "/metrics").body.decode()
    found = {}
    for name, kind in sorted(re.findall(r"^# TYPE ((?:warmlane|gen_ai)_\w+) (\w+)", page, re.M)):
        series = " ".join(re.findall(rf"^{name}(?:_count)?{{(.*)}}", page, re.M))
        labels = {label for label in re.findall(r'(\w+)="', series) if "otel_" not in label}
        found[name] = [kind, *sorted(labels)]
    return found
