"""Which files of a repository or folder to use, judged by their names alone."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from warmlane_common.errors import UserError
from warmlane_engine.models.shards import model_name, shards

DEFAULT_QUANT = "Q4_0"
# Embedders and rerankers are small, and users keep their vectors and thresholds for years.
ENCODER_QUANT = "F16"
CROSS_ENCODER = "BertForSequenceClassification"
CONVERTED_QUANTS = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"

# In order of preference: near the default in size, then larger, and last those of lower quality.
_FALLBACKS = (
    *(DEFAULT_QUANT, "Q4_K_M", "Q4_K_S", "IQ4_NL", "IQ4_XS", "MXFP4", "Q4_1", "Q5_K_M", "Q5_K_S"),
    *("Q5_0", "Q6_K", "Q8_0", "F16", "BF16", "F32", "Q3_K_L", "Q3_K_M"),
)
_LABEL = re.compile(
    r"(?<![A-Z0-9])((?:UD-)?[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4)(?![A-Z0-9])"
)
# Heads that guess tokens ahead for another model, and cannot answer by themselves.
_DRAFT = r"(mtp|eagle\d|dflash\d?|dspark|draft)"
_NOT_A_MODEL = re.compile(rf"mmproj|(^|[._-])imatrix\.gguf$|^\.|^{_DRAFT}[._-]", re.IGNORECASE)
_MAYBE_A_DRAFT = re.compile(rf"(^|[/._-]){_DRAFT}[/._-]", re.IGNORECASE)


@dataclass(frozen=True)
class Choice:
    quant: str
    gguf_files: list[Path]  # Empty when the safetensors are to be converted.


def choose(origin: str, names: Collection[str], quant: str | None) -> Choice:
    """Prefers a ready GGUF file to a conversion. `origin` is for messages."""
    models = _gguf_models(names)
    if is_sentence_transformer(names):
        quant = quant or ENCODER_QUANT
    if found := _find(models, quant):
        if len(found) > 1:
            raise UserError(
                f"{origin} has several such models. Name one after the colon: "
                f"{', '.join(map(model_name, found))}."
            )
        files = shards(found[0])
        if missing := [file for file in files if file.as_posix() not in names]:
            raise UserError(f"{origin} lacks {missing[0]}, which is part of a split model.")
        return Choice(quant or _label(found[0]), files)

    convertible = WEIGHTS in names or WEIGHTS_INDEX in names
    if convertible and (quant or DEFAULT_QUANT) in CONVERTED_QUANTS:
        return Choice(quant or DEFAULT_QUANT, [])
    offered = {*map(_label, models), *(CONVERTED_QUANTS if convertible else ())}
    if not offered:
        raise UserError(
            f"{origin} has no GGUF model and no {WEIGHTS}. Use a GGUF repository of this model."
        )
    raise UserError(
        f"{origin} is not available as {quant or DEFAULT_QUANT}. "
        f"Name one of these after a colon: {', '.join(sorted(offered))}."
    )


def is_sentence_transformer(names: Collection[str]) -> bool:
    return MODULES in names and (WEIGHTS in names or WEIGHTS_INDEX in names)


def may_be_a_model(path: Path) -> bool:
    return not _NOT_A_MODEL.search(path.name)


def _gguf_models(names: Collection[str]) -> list[Path]:
    """The first file of each model. One that is offered both split and whole counts once."""
    paths = [Path(name) for name in sorted(names) if name.endswith(".gguf")]
    paths = list(filter(may_be_a_model, paths))
    # A whole model that includes its MTP head says so too, but then all files beside it do.
    paths = [path for path in paths if not _MAYBE_A_DRAFT.search(path.as_posix())] or paths
    return list({(path.parent, model_name(path)): shards(path)[0] for path in paths}.values())


def _find(models: list[Path], quant: str | None) -> list[Path]:
    for label in [quant] if quant else _FALLBACKS:
        if found := [model for model in models if _label(model) == label]:
            return found
    if not quant:
        return models if len(models) == 1 else []
    exact = [model for model in models if model_name(model).upper() == quant]
    aliases = (f"UD-{quant}", quant.removesuffix("_MOE"))  # llama.cpp calls MXFP4 MXFP4_MOE.
    return exact or [model for model in models if _label(model) in aliases]


def _label(model: Path) -> str:
    """The quantization that a file's path names, or else the file's own name."""
    labels: list[str] = _LABEL.findall(f"{model.parent}/{model_name(model)}".upper())
    return re.sub("^FP", "F", labels[-1]) if labels else model_name(model).upper()
