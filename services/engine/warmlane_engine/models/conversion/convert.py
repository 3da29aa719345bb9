"""safetensors to GGUF, one tensor in memory at a time."""

import functools
import math
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter, LlamaFileType
from gguf.utility import LocalTensor
from numpy.typing import NDArray
from pydantic import BaseModel

from warmlane_common.errors import quote
from warmlane_engine.backend.quantize import QuantizeError, quantize
from warmlane_engine.models import cache, progress
from warmlane_engine.models.choice import CROSS_ENCODER
from warmlane_engine.models.conversion.architecture import Architecture, Weight
from warmlane_engine.models.conversion.bert import Bert, SentenceBert
from warmlane_engine.models.conversion.checkpoint import Checkpoint, values
from warmlane_engine.models.conversion.cross_encoder import CrossEncoder
from warmlane_engine.models.conversion.decoder import Decoder
from warmlane_engine.models.conversion.families import FAMILIES
from warmlane_engine.models.conversion.token_check import matching_dialect
from warmlane_engine.models.conversion.tokens import BpeTokens, Dialect

_ARCHITECTURES: dict[str, Callable[[Checkpoint], Architecture]] = {
    **{name: functools.partial(Decoder, family) for name, family in FAMILIES.items()},
    "BertModel": SentenceBert,
    CROSS_ENCODER: CrossEncoder,
}
# Estimates, for the progress bar and the check of free space.
_BITS_PER_WEIGHT = {"F16": 16, "Q8_0": 8.5, "Q4_0": 4.7, "Q4_K_M": 4.9}


class _Identity(BaseModel):
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    """Reads config.json, and refuses a model that we cannot convert."""
    identity = checkpoint.read("config.json", _Identity)
    name = (identity.architectures or ["unnamed"])[0]
    if name not in _ARCHITECTURES:
        *others, last = dict.fromkeys(re.sub("For.*|Model", "", name) for name in _ARCHITECTURES)
        known = f"{', '.join(others)} or {last}"
        raise checkpoint.refusal(f"its architecture is {quote(name)}, not {known}")
    if identity.quantization_config:
        raise checkpoint.refusal("its weights are already quantized in another format")
    return _ARCHITECTURES[name](checkpoint)


class Conversion:
    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Checks everything but the weights, which need not be there until `run`."""
        self._checkpoint = checkpoint
        self._architecture = architecture_of(checkpoint)
        self._folder = folder
        folder.mkdir()
        self._describe_tokens = self._check_tokens()

    def run(self, quant: str) -> Path:
        weights = self._architecture.weights()
        tensors = self._tensors_for(weights)
        count = sum(math.prod(weight.shape) for weight in weights)
        full_bytes, final_bytes = 2 * count, int(count * _BITS_PER_WEIGHT[quant] / 8)
        cache.require_space(self._folder, full_bytes + (0 if quant == "F16" else final_bytes))

        full, final = self._folder / "model-F16.gguf", self._folder / f"model-{quant}.gguf"
        with progress.watching("Converting to GGUF", full, full_bytes):
            self._write_model(full, weights, tensors)
        if quant != "F16":
            with progress.watching(f"Quantizing to {quant}", final, final_bytes):
                self._quantize(full, final, quant)
        return final

    def _check_tokens(self) -> Callable[[GGUFWriter], None]:
        """Returns a function that adds the tokenizer to a GGUF file."""
        if not self._checkpoint.has("tokenizer.json"):
            raise self._checkpoint.refusal("it has no tokenizer.json")
        if isinstance(self._architecture, Bert):
            return self._architecture.tokens().describe
        size = self._architecture.vocabulary_size
        tokens = BpeTokens(self._checkpoint, size)

        def write_vocabulary(dialect: Dialect) -> Path:
            path = self._folder / "vocabulary.gguf"
            with closing(self._writer(path)) as writer:
                tokens.describe(writer, dialect)
                _write_header(writer)
            return path

        dialect = matching_dialect(self._checkpoint, tokens, size, write_vocabulary)
        return functools.partial(tokens.describe, dialect=dialect)

    def _tensors_for(self, weights: list[Weight]) -> dict[str, LocalTensor]:
        tensors = self._checkpoint.tensors()
        shapes = {source: weight.source_shape for weight in weights for source in weight.sources}
        for name, implied in shapes.items():
            if name not in tensors:
                raise self._checkpoint.damage(name, "is missing from the weights")
            if (shape := tensors[name].shape) != implied:
                raise self._checkpoint.damage(
                    name, f"has shape {shape}, where config.json implies {implied}"
                )
        for name in sorted(tensors.keys() - shapes.keys()):
            if not self._architecture.is_redundant(name):
                raise self._checkpoint.refusal(f"it has an unknown tensor, {quote(name)}")
        return tensors

    def _writer(self, path: Path) -> GGUFWriter:
        writer = GGUFWriter(path, self._architecture.gguf_name)
        writer.add_file_type(LlamaFileType.MOSTLY_F16)
        self._architecture.describe(writer)
        return writer

    def _write_model(
        self, path: Path, weights: list[Weight], tensors: dict[str, LocalTensor]
    ) -> None:
        computed = self._architecture.computed_tensors
        with closing(self._writer(path)) as writer:
            self._describe_tokens(writer)
            for name, array in computed.items():
                writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
            for weight in weights:
                dtype = _stored_type(weight)
                size_bytes = math.prod(weight.shape) * dtype.itemsize
                writer.add_tensor_info(weight.target, weight.shape, dtype, size_bytes)
            _write_header(writer)
            for array in computed.values():
                writer.write_tensor_data(array)
            for weight in weights:
                writer.write_tensor_data(self._load(weight, tensors))

    def _load(self, weight: Weight, tensors: dict[str, LocalTensor]) -> NDArray[Any]:
        array = np.empty((len(weight.sources), *weight.source_shape), _stored_type(weight))
        for source, part in zip(weight.sources, array, strict=True):
            self._fill(part.reshape(-1), source, tensors[source])
        if weight.half is not None:
            array = np.ascontiguousarray(np.split(array, 2, axis=-2)[weight.half])
        array = array.reshape(weight.source_shape if weight.doubled else weight.shape)
        return weight.rearrange(array) if weight.rearrange else array

    def _fill(self, flat: NDArray[Any], name: str, tensor: LocalTensor) -> None:
        limit = np.finfo(flat.dtype).max
        start = 0
        for chunk in values(tensor):
            if not np.abs(chunk).max() <= limit:  # Written this way to catch NaN too.
                raise self._checkpoint.refusal(f"{name} has values that F16 cannot hold")
            flat[start : start + len(chunk)] = chunk
            start += len(chunk)
        if start != len(flat):
            raise self._checkpoint.damage(name, "was cut short while being read")

    def _quantize(self, full: Path, final: Path, quant: str) -> None:
        try:
            quantize(full, final, quant)
        except QuantizeError as error:
            if "iostream" in str(error):  # This is how C++ reports a failed write.
                raise cache.cannot_write("the quantized model does not fit") from error
            raise self._checkpoint.refusal(f"it cannot be made {quant} ({error})") from error


def _stored_type(weight: Weight) -> np.dtype[Any]:
    # llama.cpp computes with norms and biases only as float32.
    return np.dtype(np.float16 if len(weight.shape) > 1 and not weight.float32 else np.float32)


def _write_header(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
