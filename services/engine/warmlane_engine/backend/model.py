"""A GGUF model: its weights, vocabulary and shape."""

import ctypes
import dataclasses
import functools
import os
from pathlib import Path
from typing import Literal, Self

import llama_cpp

from warmlane_common.errors import UserError
from warmlane_engine.backend import memory_sizes, native_log
from warmlane_engine.backend.gguf_header import tensor_shapes
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.limits import Shape, Task

TOKENIZER_KEY = "tokenizer.huggingface.json"
# GGUF has no keys for these three, so only our own conversions have them.
NORMALIZE_KEY = "sentence_transformers.normalize"
INPUT_TOKENS_KEY = "sentence_transformers.max_seq_length"
SECOND_TEXT_KEY = "sentence_transformers.second_text_offset"  # Added to the ids of a document.
RERANK_TEMPLATE_KEY = "tokenizer.chat_template.rerank"

_VECTOR_POOLINGS = (
    llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    llama_cpp.LLAMA_POOLING_TYPE_CLS,
    llama_cpp.LLAMA_POOLING_TYPE_LAST,
)
_SOFTMAX_RERANKERS = ("qwen3", "qwen3vl")  # llama.cpp gives their odds of "yes" and of "no".
_LIVE_ACTIVATIONS = 32  # Rows of the model's width that a token needs at once, generously.


class Model:
    """Owns a native model. Contexts and the vocabulary must not outlive it."""

    def __init__(self, path: Path, load: Literal["weights", "shape", "vocabulary"]) -> None:
        """Loads as much as `load` says. "shape" also proves that no tensor is cut off."""
        _check_magic(path)
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = 0
        # Weights are repacked for the CPU as they load. A mapped file would stay resident
        # beside that copy, and would crash us if someone overwrote it.
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        params.no_alloc = load == "shape"
        params.vocab_only = load == "vocabulary"
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            raise UserError(_explain(path, native_log.take_cause()))
        self.handle: llama_cpp.llama_model_p = handle
        self.path = path
        self._load = load

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_model_free(self.handle)

    @property
    def vocabulary_size(self) -> int:
        vocab = llama_cpp.llama_model_get_vocab(self.handle)
        assert vocab is not None
        return int(llama_cpp.llama_vocab_n_tokens(vocab))

    @property
    def head_size(self) -> int:
        return int(self._hyper("attention.key_length") or self._usual_head_size)

    @property
    def normalizes(self) -> bool:
        return self.metadata(NORMALIZE_KEY) != "false"

    @property
    def scores_by_softmax(self) -> bool:
        return self.metadata("general.architecture") in _SOFTMAX_RERANKERS

    @functools.cached_property
    def task(self) -> Task:
        pooling = int(self._hyper("pooling_type") or 0)
        if llama_cpp.llama_model_has_encoder(self.handle):
            raise UserError(f"{self.path} has an encoder of T5's kind, which warmlane cannot run.")
        if pooling in _VECTOR_POOLINGS:
            return "embed"
        says_rank = pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        if self._causal and not says_rank:
            return "generate"
        # llama.cpp's converter names no pooling for a BERT reranker, so only its head shows it.
        is_split = int(self.metadata("split.count") or 1) > 1  # Any of its files may have the head.
        if (says_rank and is_split) or "cls.output.weight" in tensor_shapes(self.path):
            self._check_labels()
            return "rerank"
        if says_rank:
            raise UserError(f"{self.path} is a reranker without its head (cls.output.weight).")
        raise UserError(
            f"{self.path} is an encoder model that names no pooling type, so it can neither "
            "generate nor embed text. Pull its sentence-transformers repository instead."
        )

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.handle, self.metadata)

    def shape(self) -> Shape:
        model = self.handle
        heads = llama_cpp.llama_model_n_head(model) or 1
        key_size = self.head_size
        value_size = int(self._hyper("attention.value_length") or self._usual_head_size)
        kv_heads = llama_cpp.llama_model_n_head_kv(model) or heads
        kv_values = llama_cpp.llama_model_n_layer(model) * kv_heads * (key_size + value_size)
        shape = Shape(
            context_tokens=llama_cpp.llama_model_n_ctx_train(model),
            weights_bytes=llama_cpp.llama_model_size(model),
            cell_bytes=2 * kv_values,  # In F16.
            recurrent=llama_cpp.llama_model_is_recurrent(model)
            or llama_cpp.llama_model_is_hybrid(model),
            sliding_window=llama_cpp.llama_model_n_swa(model) > 0,
            head_size=value_size if value_size % 32 else key_size,
        )
        if self.task != "generate":
            return self._as_encoder(shape)
        if shape.partial_hits:  # All its layers are alike.
            return shape
        return dataclasses.replace(shape, **self._memory_sizes()._asdict())

    def metadata(self, key: str) -> str:
        """Empty if the file lacks that key."""
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), None, 0)
        buffer = ctypes.create_string_buffer(max(0, size) + 1)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def _memory_sizes(self) -> memory_sizes.MemorySizes:
        if self._load != "shape":
            with Model(self.path, load="shape") as model:
                return model._memory_sizes()
        if sizes := memory_sizes.measure(self.handle):
            return sizes
        raise UserError(f"cannot start {self.path}: {native_log.take_cause()}")

    def _as_encoder(self, shape: Shape) -> Shape:
        """Its cells are the tokens of one step, which hold activations and a row of the mask."""
        width = llama_cpp.llama_model_n_embd(self.handle)
        cell_bytes = 4 * (_LIVE_ACTIVATIONS * width + shape.context_tokens)
        if self._causal:  # A decoder fills its KV cache too, and two buffers with unwanted logits.
            cell_bytes += shape.cell_bytes + 2 * 4 * self.vocabulary_size
        dimensions = llama_cpp.llama_model_n_embd_out(self.handle)
        return dataclasses.replace(
            shape,
            task=self.task,
            cell_bytes=cell_bytes,
            embedding_dimensions=dimensions if self.task == "embed" else 0,
            input_tokens=int(self.metadata(INPUT_TOKENS_KEY) or 0),
        )

    def _check_labels(self) -> None:
        count = llama_cpp.llama_model_n_cls_out(self.handle)
        labels = [llama_cpp.llama_model_cls_label(self.handle, index) for index in range(count)]
        if self.scores_by_softmax and labels != [b"yes", b"no"]:
            raise UserError(f'{self.path} is a classifier whose labels are not "yes" and "no".')
        if not self.scores_by_softmax and count != 1:
            raise UserError(f"{self.path} is a classifier with {count} labels; a reranker has one.")

    @property
    def _usual_head_size(self) -> int:
        heads = llama_cpp.llama_model_n_head(self.handle) or 1
        return int(llama_cpp.llama_model_n_embd(self.handle) // heads)

    @property
    def _causal(self) -> bool:
        return self._hyper("attention.causal") != "false"

    def _hyper(self, key: str) -> str:
        return self.metadata(f"{self.metadata('general.architecture')}.{key}")


def _check_magic(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise UserError(f"cannot read model {path}: {error.strerror}.") from error
    if magic != b"GGUF":
        raise UserError(f"{path} is not a GGUF file.")


def _explain(path: Path, cause: str) -> str:
    if "file bounds" in cause or cause.startswith("gguf_"):
        return f"{path} is truncated or damaged. Fetch it again. ({cause})"
    return f"cannot load {path}: {cause}"
