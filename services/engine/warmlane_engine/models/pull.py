"""Turns a source into the path of a GGUF model that loads.

Every server start imports this module, so it imports llama.cpp and the slow conversion code lazily.
"""

import json
from pathlib import Path

from warmlane_common.errors import UserError
from warmlane_common.files import os_errors
from warmlane_engine.models import cache
from warmlane_engine.models.choice import (
    CROSS_ENCODER,
    DEFAULT_QUANT,
    ENCODER_QUANT,
    Choice,
    choose,
    is_sentence_transformer,
)
from warmlane_engine.models.shards import shards
from warmlane_engine.models.source import File, Folder, Repository, parse


def pull(source: str) -> Path:
    """Returns the model's absolute path, or its first shard's, fetching or converting if needed."""
    parsed = parse(source)
    if path := _find(parsed):
        return path
    if isinstance(parsed, Repository):
        _fetch(parsed)
    elif isinstance(parsed, Folder):
        _convert(parsed)
    if path := _find(parsed):
        return path
    raise UserError(f"{source} changed while it was being pulled. Pull it again.")


def cached(source: str) -> Path | None:
    """What `pull` would return at once, or None if it would have to fetch or convert first."""
    parsed = parse(source)
    path = _find(parsed)
    if path is None and isinstance(parsed, Folder):
        from warmlane_engine.models.conversion.checkpoint import Checkpoint
        from warmlane_engine.models.conversion.convert import architecture_of

        architecture_of(Checkpoint(parsed.path, str(parsed.path)))
    return path


def locate(source: str) -> Path | None:
    """As `cached`, without checking that the model loads."""
    return _place(parse(source))[0]


def _place(source: File | Folder | Repository) -> tuple[Path | None, Path | None]:
    """The model's file, and its entry in the cache if it has one."""
    match source:
        case File():
            return source.path, None
        case Folder():
            choice, entry = _choose_from(source)
            if choice.gguf_files:
                return source.path / choice.gguf_files[0], None
        case Repository():
            entry = _entry(source)
    return cache.model_in(entry), entry


def _find(source: File | Folder | Repository) -> Path | None:
    path, entry = _place(source)
    try:
        return _verified(path) if path else None
    except UserError as error:
        if not entry:
            raise
        raise UserError(f"{error} To replace it, delete {entry.resolve()}.") from error


def _verified(path: Path) -> Path:
    from warmlane_engine.backend.model import Model

    files = shards(path)
    if len(files) > 1:
        for file in files:
            if not file.is_file():
                raise UserError(f"{file} is missing. A split model needs all {len(files)} files.")
    with Model(files[0], load="shape"):
        return files[0]


def _choose_from(folder: Folder) -> tuple[Choice, Path]:
    """What to take from a folder, and the cache entry for it if that needs converting."""
    with os_errors(f"read {folder.path}"):
        paths = [*folder.path.iterdir(), *folder.path.glob("*/*.gguf")]
        names = [path.relative_to(folder.path).as_posix() for path in paths]
        choice = choose(str(folder.path), names, folder.quant)
        if not (folder.quant or choice.gguf_files) and _is_cross_encoder(folder.path):
            choice = Choice(ENCODER_QUANT, [])
        return choice, cache.folder_entry(folder.path, choice.quant)


def _is_cross_encoder(folder: Path) -> bool:
    """Its files' names do not show it. A damaged config is left for the conversion to explain."""
    try:
        return CROSS_ENCODER in json.loads((folder / "config.json").read_bytes())["architectures"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _entry(repository: Repository) -> Path:
    parent = cache.revision_folder(repository)
    if not repository.quant and (parent / cache.DEFAULT_LINK).is_symlink():
        return parent / cache.DEFAULT_LINK
    return parent / (repository.quant or DEFAULT_QUANT)


def _convert(folder: Folder) -> None:
    from warmlane_engine.models.conversion.checkpoint import Checkpoint
    from warmlane_engine.models.conversion.convert import Conversion

    choice, entry = _choose_from(folder)
    with cache.writing(entry.parent) as work:
        if cache.model_in(entry):  # Another pull made it while we waited for the lock.
            return
        cache.clear(work)
        checkpoint = Checkpoint(folder.path, str(folder.path))
        model = Conversion(checkpoint, work / "converted").run(choice.quant)
        _publish([model], entry, work, checkpoint.origin)
        cache.clear(entry.parent, keep=entry.name)


def _fetch(repository: Repository) -> None:
    from warmlane_engine.models.conversion.checkpoint import DESCRIPTION_FILES, Checkpoint
    from warmlane_engine.models.conversion.convert import Conversion
    from warmlane_engine.models.hub import Commit

    parent = cache.revision_folder(repository)
    with cache.writing(parent) as work:
        if cache.model_in(_entry(repository)):
            return
        commit = Commit(repository, work)
        choice = choose(commit.origin, commit.sizes, repository.quant)
        if not choice.gguf_files:
            commit.download_matching(DESCRIPTION_FILES)
        reranks = not choice.gguf_files and _is_cross_encoder(commit.folder)
        if reranks and not repository.quant:
            choice = Choice(ENCODER_QUANT, [])
        entry = parent / choice.quant
        if not cache.model_in(entry):
            if choice.gguf_files:
                commit.download_weights([file.as_posix() for file in choice.gguf_files])
                files = [commit.folder / file for file in choice.gguf_files]
            else:
                # Every check that could refuse the model runs before its weights are downloaded.
                checkpoint = Checkpoint(commit.folder, repository.name)
                conversion = Conversion(checkpoint, work / "converted")
                commit.download_weights(checkpoint.weight_files())
                files = [conversion.run(choice.quant)]
            _publish(files, entry, work, repository.name, commit.id)
        if not repository.quant:
            _set_default(parent, choice.quant)
        elif reranks or is_sentence_transformer(commit.sizes):
            _set_default(parent, ENCODER_QUANT)  # Or a Q4_0 entry would become the default.


def _set_default(parent: Path, quant: str) -> None:
    (parent / cache.DEFAULT_LINK).unlink(missing_ok=True)
    if quant != DEFAULT_QUANT:
        (parent / cache.DEFAULT_LINK).symlink_to(quant)


def _publish(files: list[Path], entry: Path, work: Path, origin: str, commit: str = "") -> None:
    try:
        _verified(files[0])
    except UserError as error:  # The work folder is gone by the time anyone reads this.
        raise UserError(str(error).replace(str(files[0].parent), origin)) from error
    note = work / "origin"
    note.write_text(f"{origin}@{commit}\n" if commit else f"{origin}\n")
    cache.publish([*files, note], entry, work)
