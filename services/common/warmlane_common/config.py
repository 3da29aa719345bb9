"""Every setting, with its default. docs/configuration.md explains them."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from warmlane_common import machine
from warmlane_common.addresses import DEFAULT_ADDRESS, check_address
from warmlane_common.units import parse_bytes, parse_seconds

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]
Bytes = Annotated[int, BeforeValidator(parse_bytes), Field(gt=0)]
Address = Annotated[str, AfterValidator(check_address)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]{0,63}$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class LimitSettings(Section):
    """An engine's limits. None leaves one to the model and the memory budget."""

    max_input_length: Count | None = None
    max_total_tokens: Annotated[Count, Field(ge=2)] | None = None
    max_batch_prefill_tokens: Count = 512
    max_batch_total_tokens: Annotated[Count, Field(ge=2)] | None = None
    max_waiting_tokens: Annotated[int, Field(ge=0)] = 20

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        prompt, total = self.max_input_length, self.max_total_tokens
        cells = self.max_batch_total_tokens
        for name, limit in ("max_total_tokens", total), ("max_batch_total_tokens", cells):
            if prompt and limit and prompt >= limit:
                raise ValueError(
                    f"max_input_length ({prompt:,}) must be under {name} ({limit:,}), "
                    "to leave room for an answer"
                )
        if total and cells and total > cells:
            raise ValueError(
                f"max_total_tokens ({total:,}) must fit in max_batch_total_tokens ({cells:,})"
            )
        return self


class ModelSettings(LimitSettings):
    source: Annotated[str, Field(min_length=1)]

    @field_validator("source")
    @classmethod
    def _anchor_path(cls, source: str, info: ValidationInfo) -> str:
        folder = info.context or Path()
        source = os.path.expanduser(source)
        path = source.partition(":")[0]
        is_path = path.startswith(".") or path.endswith(".gguf") or os.path.exists(folder / path)
        return str(folder.absolute() / source) if is_path else source


class EngineSettings(LimitSettings):
    """The flags of `warmlane engine`."""

    model: str
    listen: Address
    name: Name = "default"
    threads: Annotated[int, Field(ge=1, le=512)] = Field(default_factory=machine.usable_cores)
    memory_budget: Bytes = Field(default_factory=machine.default_memory_budget)
    drain_timeout: Seconds = 30.0

    def flags(self) -> list[str]:
        units = {"memory_budget": "B", "drain_timeout": "s"}
        return [
            f"--{key.replace('_', '-')}={value}{units.get(key, '')}"
            for key, value in self.model_dump(exclude_none=True).items()
        ]


class Config(Section):
    listen: Address = DEFAULT_ADDRESS
    memory_budget: Bytes | None = None
    drain_timeout: Seconds = 30.0
    models: dict[Name, ModelSettings] = {}
