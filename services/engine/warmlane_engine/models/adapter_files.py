"""Reads a LoRA adapter, from PEFT's safetensors or from GGUF, and checks it against its base."""

import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
import pydantic
from numpy.typing import NDArray

from warmlane_common.errors import UserError, quote
from warmlane_common.files import os_errors
from warmlane_engine.backend.gguf_header import tensor_shapes
from warmlane_engine.backend.kernels.adapters import MAX_RANK, WIDTH_MULTIPLE, Delta
from warmlane_engine.backend.model import Model
from warmlane_engine.models.conversion.checkpoint import Checkpoint, values
from warmlane_engine.models.conversion.families import FAMILIES
from warmlane_engine.models.shards import shards

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_LAYER_NAME = re.compile(r"model\.layers\.(\d+)\.(.+)")
_MERGE = "Merge it into its base, and serve that as a model"
_ACTIVATED = "is an activated LoRA, which applies to only a part of a prompt"

Pairs = dict[str, dict[str, NDArray[np.float32]]]  # By matrix, and then by "a" and "b".


class _PeftConfig(pydantic.BaseModel):
    peft_type: Literal["LORA"]
    lora_alpha: pydantic.FiniteFloat = 8
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = None
    use_rslora: bool = False
    alora_invocation_tokens: list[int] | None = None
    layer_replication: None = None

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def files_of(path: Path) -> list[Path]:
    """`path` is a GGUF file, or a PEFT folder or the weights in it."""
    folder = path.parent if path.name == _WEIGHTS else path
    return [folder / _CONFIG, folder / _WEIGHTS] if folder.is_dir() else [path]


def digest_of(path: Path, base_digest: str) -> str:
    digest = hashlib.sha256(base_digest.encode())
    for file in files_of(path):
        with os_errors(f"read {file}"), file.open("rb") as opened:
            hashlib.file_digest(opened, lambda: digest)
    return f"sha256:{digest.hexdigest()}"


def read(path: Path, base: Model) -> Iterator[Delta]:
    """Raises UserError, perhaps after it has yielded some."""
    if base.task != "generate":
        raise UserError("its base does not generate text, and only such a model takes adapters.")
    shapes = {name: s for file in shards(base.path) for name, s in tensor_shapes(file).items()}
    first, *others = files_of(path)
    count = 0
    for delta in _from_peft(first.parent, base) if others else _from_gguf(first, base):
        if fault := _misfit(delta, shapes.get(delta.matrix)):
            raise UserError(f"{path} does not fit its base: {fault}.")
        count += 1
        yield delta
    if not count:
        raise UserError(f"{path} has no LoRA matrices.")


def _misfit(delta: Delta, shape: tuple[int, ...] | None) -> str:
    matrix, a, b = quote(delta.matrix), delta.a, delta.b
    if not shape:
        return f"the base has no matrix {matrix}"
    columns, rows, experts, _ = shape
    if delta.matrix == "token_embd.weight" or experts > 1:
        return f"it changes {matrix}, but embeddings and experts cannot be adapted. {_MERGE}"
    if (len(b), a.shape[1], b.shape[1]) != (rows, columns, len(a)):
        own = f"{len(b):,} by {a.shape[1]:,}"
        return f"its {matrix} is {own}, and the base's is {rows:,} by {columns:,}"
    if rows % WIDTH_MULTIPLE or columns % WIDTH_MULTIPLE:
        return f"the sides of {matrix} are not multiples of {WIDTH_MULTIPLE}. {_MERGE}"
    if len(a) > MAX_RANK:
        return f"its rank is {len(a):,}, and the limit is {MAX_RANK}. {_MERGE}"
    if not all(
        abs(each).max() <= np.finfo(np.float16).max for each in (a, b, np.array(delta.scale))
    ):
        return f"its {matrix} has values that are not finite, or beyond the range of F16"
    return ""


def _whole(pairs: Pairs, path: Path) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    for name, pair in pairs.items():
        if len(pair) != 2 or any(each.ndim != 2 or not each.size for each in pair.values()):
            raise UserError(f"{path} does not have two plain matrices for {quote(name)}.")
        yield name, pair["a"], pair["b"]


def _from_gguf(path: Path, base: Model) -> Iterator[Delta]:
    pairs: Pairs = {}
    try:
        with os_errors(f"read {path}"):
            reader = gguf.GGUFReader(path)
        facts = {name: field.contents() for name, field in reader.fields.items()}
        if facts.get("adapter.type") != "lora":
            raise UserError(f"{path} is not a LoRA adapter.")
        for tensor in reader.tensors:
            matrix, _, side = tensor.name.rpartition(".lora_")
            if side not in ("a", "b"):
                raise UserError(f"{path} replaces {quote(tensor.name)}. {_MERGE}.")
            pairs.setdefault(matrix, {})[side] = gguf.dequantize(tensor.data, tensor.tensor_type)
        alpha = float(facts.get("adapter.lora.alpha", 0))
    except (ValueError, LookupError, TypeError, NotImplementedError) as error:
        raise UserError(f"{path} is damaged, or is no GGUF file or PEFT folder.") from error
    theirs, ours = str(facts.get("general.architecture")), base.metadata("general.architecture")
    if theirs != ours:
        raise UserError(
            f'{path} is for the architecture {quote(theirs)}, and its base is "{ours}".'
        )
    if "adapter.alora.invocation_tokens" in facts:
        raise UserError(f"{path} {_ACTIVATED}.")
    for matrix, a, b in _whole(pairs, path):
        yield Delta(matrix, a, b, alpha / len(a) if alpha else 1)


def _from_peft(folder: Path, base: Model) -> Iterator[Delta]:
    checkpoint, architecture = (
        Checkpoint(folder, str(folder)),
        base.metadata("general.architecture"),
    )
    config = checkpoint.read(_CONFIG, _PeftConfig)
    if config.alora_invocation_tokens:
        raise UserError(f"{folder} {_ACTIVATED}.")
    family = next((f for f in FAMILIES.values() if f.gguf_name == architecture), None)
    if not family:
        raise UserError(
            f'PEFT\'s names are not known for the architecture "{architecture}". '
            "Convert the adapter to GGUF, with llama.cpp's convert_lora_to_gguf.py."
        )
    targets = {part.source: part.target for part in family.layer}
    pairs: Pairs = {}
    for name, tensor in checkpoint.tensors([_WEIGHTS]).items():
        if not (parts := _PEFT_NAME.fullmatch(name)):  # As with DoRA, or modules_to_save.
            raise UserError(f"{folder} has {quote(name, 120)}, which is no LoRA matrix. {_MERGE}.")
        flat = np.concatenate([np.empty(0, np.float32), *values(tensor)])
        pairs.setdefault(parts[1], {})[parts[2].lower()] = flat.reshape(tensor.shape)
    for module, a, b in _whole(pairs, folder):
        matrix = "output" if module == "lm_head" else module
        if (layer := _LAYER_NAME.fullmatch(module)) and (target := targets.get(layer[2])):
            matrix = f"blk.{layer[1]}.{target}"
            is_rotated = target in ("attn_q", "attn_k") and family.rotates_neighbours
            if is_rotated and len(b) % base.head_size == 0:  # As the base's rows were reordered.
                b = (
                    b.reshape(-1, 2, base.head_size // 2, b.shape[1])
                    .swapaxes(1, 2)
                    .reshape(b.shape)
                )
        try:
            yield Delta(f"{matrix}.weight", a, b, config.scale(module, len(a)))
        except re.error:
            raise checkpoint.damage(_CONFIG, "has an alpha_pattern that is no regex") from None
