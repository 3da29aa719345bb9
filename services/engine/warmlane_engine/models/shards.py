"""A large GGUF model is split into files named NAME-00001-of-00003.gguf and so on."""

import re
from pathlib import Path

_SHARD = re.compile(r"(.+)-\d{5}-of-(?!00000)(\d{5})\.gguf")


def shards(path: Path) -> list[Path]:
    """All files of the model that `path` belongs to, in order, whether or not they exist."""
    match = _SHARD.fullmatch(path.name)
    if not match:
        return [path]
    name, count = match.groups()
    return [path.with_name(f"{name}-{n:05}-of-{count}.gguf") for n in range(1, int(count) + 1)]


def model_name(path: Path) -> str:
    """The name that all shards of a model share."""
    match = _SHARD.fullmatch(path.name)
    return match[1] if match else path.stem
