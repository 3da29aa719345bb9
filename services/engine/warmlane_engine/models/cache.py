"""The model cache. An entry is a folder of GGUF files, and appears whole or not at all.

Later releases must open this layout, which docs/models.md describes.
"""

import hashlib
import os
import shutil
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warmlane_common.config.units import format_bytes
from warmlane_common.errors import UserError
from warmlane_common.files import os_errors
from warmlane_engine.models import progress
from warmlane_engine.models.choice import NAMED_TEMPLATES, POOLING, may_be_a_model
from warmlane_engine.models.source import Repository

DEFAULT_LINK = "_default"
_ADVICE = "Free some space, or set WARMLANE_CACHE to another folder."


class Interrupted(UserError):
    """A download broke off. Its complete files are kept for the next attempt."""


def home() -> Path:
    base = os.environ.get("WARMLANE_CACHE") or (
        Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "warmlane"
    )
    return Path(base).expanduser().absolute()


def root() -> Path:
    return home() / "models" / "v1"


def revision_folder(repository: Repository) -> Path:
    """The folder that holds one revision's entries, one for each quantization."""
    return root() / "hub" / repository.name / urllib.parse.quote(repository.revision, safe="")


def folder_entry(folder: Path, quant: str) -> Path:
    """Where a folder's conversion belongs. The path changes when the folder's files do."""
    files = [*sorted(folder.iterdir()), folder / POOLING, *sorted(folder.glob(NAMED_TEMPLATES))]
    states = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.suffix in (".safetensors", ".json", ".jinja") and file.is_file()
    ]
    return root() / "folders" / _digest(str(folder.resolve())) / quant / _digest(ascii(states))


def model_in(entry: Path) -> Path | None:
    with os_errors(f"read the model cache {entry}"):
        # Earlier releases could store a draft here. Ignoring it lets the model be fetched.
        return min(filter(may_be_a_model, entry.resolve().glob("*.gguf")), default=None)


@contextmanager
def writing(parent: Path) -> Iterator[Path]:
    """Locks a folder of entries and yields its work folder, which may hold a killed run's files."""
    from filelock import FileLock, Timeout

    work = parent / ".work"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(parent / ".lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            progress.say("Waiting for another pull of this model")
            held = lock.acquire()
        with held:
            work.mkdir(exist_ok=True)
            try:
                yield work
            except Exception as error:
                if not isinstance(error, Interrupted):
                    shutil.rmtree(work, ignore_errors=True)
                raise
            shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise cannot_write(error.strerror or str(error)) from error


def clear(folder: Path, keep: str = "") -> None:
    """Removes the folders in `folder`, except `keep` and the hidden ones."""
    for child in folder.iterdir():
        if child.name != keep and not child.name.startswith("."):
            shutil.rmtree(child, ignore_errors=True)


def publish(files: list[Path], entry: Path, work: Path) -> None:
    """Moves `files` into a new entry atomically, so a power cut cannot leave half of it."""
    staged = work / "staged"
    staged.mkdir()
    for file in files:
        target = staged / file.name
        if file.is_symlink():  # Into Hugging Face's cache, which its owner may clear at any time.
            _link_or_copy(file.resolve(), target)
        else:
            file.rename(target)
        with target.open("rb") as opened:
            os.fsync(opened.fileno())
    shutil.rmtree(entry, ignore_errors=True)  # It exists if someone deleted only its model.
    staged.rename(entry)


def require_space(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise cannot_write(
            f"it needs {format_bytes(needed_bytes)} more and has {format_bytes(free_bytes)} free"
        )


def cannot_write(cause: str) -> UserError:
    cause = " ".join(cause.split())
    return UserError(f"cannot write to the model cache {root()}: {cause}. {_ADVICE}")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # It is on another file system, or belongs to another user.
        shutil.copyfile(source, target)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
