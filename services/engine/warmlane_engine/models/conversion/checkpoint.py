"""A Hugging Face checkpoint on disk: its JSON files and its safetensors."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from warmlane_common.errors import UserError, quote
from warmlane_engine.models.choice import MODULES, NAMED_TEMPLATES, POOLING, WEIGHTS, WEIGHTS_INDEX

# Patterns for fnmatch.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    NAMED_TEMPLATES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    MODULES,
    POOLING,
    WEIGHTS_INDEX,
)
_STORED_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}
_CHUNK_VALUES = 2**22
# A model that also sees images has this before or after the "model." of its text tensors.
_TEXT_PART = "language_model."

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class _Index(pydantic.BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    origin: str  # Its name in messages.

    def refusal(self, reason: str) -> UserError:
        """The error for a valid checkpoint that we cannot convert correctly."""
        return UserError(
            f"cannot convert {self.origin}: {reason}. Use a GGUF repository of this model."
        )

    def damage(self, name: str, fault: str) -> UserError:
        return UserError(f"{self.origin}: {name} {fault}. Repair it or fetch the model again.")

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8")
        except OSError as error:
            raise self.damage(name, f"cannot be read ({error.strerror})") from error
        except UnicodeDecodeError as error:
            raise self.damage(name, "is not UTF-8") from error

    def read(self, name: str, schema: type[Schema], *, optional: bool = False) -> Schema:
        """Reads a JSON file. An optional one that is absent counts as empty."""
        try:
            data: Any = {} if optional and not self.has(name) else json.loads(self.text(name))
        except json.JSONDecodeError as error:
            raise self.damage(name, f"is not valid JSON (line {error.lineno})") from error
        return self.validate(name, data, schema)

    def validate(self, name: str, data: Any, schema: type[Schema]) -> Schema:
        try:
            return schema.model_validate(data)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            key = quote(".".join(map(str, fault["loc"])))
            raise self.damage(name, f"is wrong at {key} ({fault['msg']})") from error

    def weight_files(self) -> list[str]:
        if not self.has(WEIGHTS_INDEX):
            return [WEIGHTS]
        names = sorted(set(self.read(WEIGHTS_INDEX, _Index).weight_map.values()))
        for name in names:
            if Path(name).name != name or not name.isprintable():
                raise self.damage(WEIGHTS_INDEX, f"names {quote(name)}, which is not beside it")
        return names

    def tensors(self, files: list[str] | None = None) -> dict[str, LocalTensor]:
        """Finds every tensor and checks that it fits in its file, without reading it."""
        return {
            name.replace(_TEXT_PART, ""): tensor
            for file in files or self.weight_files()
            for name, tensor in self._tensors_in(file).items()
        }

    def _tensors_in(self, name: str) -> dict[str, LocalTensor]:
        try:
            tensors = SafetensorsLocal(self.folder / name).tensors
            for prefix in "", "bert.":  # Older BERTs saved the numbers 0 to 511.
                tensors.pop(f"{prefix}embeddings.position_ids", None)
            file_bytes = (self.folder / name).stat().st_size
            for tensor in tensors.values():
                if tensor.dtype not in _STORED_TYPES:
                    raise self.refusal(f"it has {quote(tensor.dtype)} weights")
                span = tensor.data_range
                size = math.prod(tensor.shape) * _STORED_TYPES[tensor.dtype].itemsize
                if span.size != size or not 0 < span.offset <= file_bytes - size:
                    raise self.damage(name, "is truncated or damaged")
        except OSError as error:
            raise self.damage(name, f"cannot be read ({error.strerror})") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.damage(name, "is truncated or not a safetensors file") from error
        return tensors


def values(tensor: LocalTensor) -> Iterator[NDArray[np.float32]]:
    """Yields a tensor's values in flat chunks: a whole embedding is gigabytes as float32."""
    count = math.prod(tensor.shape)
    with tensor.data_range.filename.open("rb") as file:
        file.seek(tensor.data_range.offset)
        for start in range(0, count, _CHUNK_VALUES):
            chunk = np.fromfile(
                file, _STORED_TYPES[tensor.dtype], min(_CHUNK_VALUES, count - start)
            )
            if tensor.dtype == "BF16":  # NumPy lacks this type: it is the top half of a float32.
                chunk = (chunk.astype(np.uint32) << 16).view(np.float32)
            yield chunk.astype(np.float32, copy=False)
