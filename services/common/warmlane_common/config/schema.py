"""Every setting, with its default. docs/configuration.md and docs/tenants.md explain them."""

from datetime import UTC, tzinfo
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from warmlane_common import machine
from warmlane_common.config.api_keys import KeyLabel, label_keys
from warmlane_common.config.values import (
    Address,
    Bytes,
    Count,
    DatabaseEntry,
    EngineThreads,
    File,
    Fraction,
    KeyDigests,
    ModelName,
    Name,
    Origin,
    Seconds,
    Section,
    Source,
    TemplateKwargs,
    Threads,
    TimeZone,
    anchor_file,
)
from warmlane_common.errors import UserError
from warmlane_common.files import read_text
from warmlane_common.rpc.addresses import DEFAULT_ADDRESS

ANONYMOUS = "anonymous"
_LONGEST_SYSTEM_PROMPT = 100_000
_ADAPTER_SETTINGS = {"base", "adapter", "dedicated_to", "sampling", "truncate"}
_BUDGETS = "tokens_per_day", "tokens_per_month", "thread_hours_per_day", "thread_hours_per_month"

KvType = Literal["f16", "q8_0"]
_TokenBudget = Annotated[int, Field(ge=1, le=10**15)]
_HourBudget = Annotated[float, Field(gt=0, le=10**9)]


class LimitSettings(Section):
    """An engine's limits. A limit that is None is derived from the model and the memory budget."""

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


class SamplingSettings(Section):
    """A model's defaults, for requests that leave these unset."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    typical_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None


class ChatSettings(Section):
    chat_template: File | None = None
    chat_template_kwargs: TemplateKwargs | None = None


class LoadSettings(Section):
    draft: Source | None = None
    kv_type: KvType = "f16"
    sharded: bool = False


class ModelSettings(LimitSettings, ChatSettings, LoadSettings):
    source: Source = ""  # Empty for an adapter.
    base: str = ""
    adapter: File | None = None
    engines: Annotated[int, Field(ge=1, le=64)] | None = None
    threads: EngineThreads | None = None
    idle_unload: Seconds | None = None
    dedicated_to: str | None = None
    sampling: SamplingSettings = SamplingSettings()
    truncate: bool = False

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if bool(self.base) != bool(self.adapter):
            raise ValueError("base and adapter go together")
        if not (self.source or self.base):
            raise ValueError("source is required, or else base and adapter")
        if self.base and (others := self.model_fields_set - _ADAPTER_SETTINGS):
            raise ValueError(f"an adapter runs on its base's engines, so it has no {min(others)}")
        return self


class EngineSettings(LimitSettings, ChatSettings, LoadSettings):
    """The flags of `warmlane engine`."""

    model: str
    listen: Address
    name: ModelName = "default"
    adapters: dict[ModelName, File] = Field(default={})
    threads: EngineThreads = Field(default_factory=machine.usable_cores)
    memory_budget: Bytes = Field(default_factory=machine.default_memory_budget)
    drain_timeout: Seconds = 30.0
    warming_timeout: Seconds | None = None
    internal_tls: Path | None = None
    health_listen: Address | None = None

    def flags(self) -> list[str]:
        """`up` sends the adapters as an order instead, since they can change."""
        units = {"memory_budget": "B", "drain_timeout": "s", "warming_timeout": "s"}
        values = self.model_dump(exclude_none=True, exclude={"adapters", "sharded"})
        flags = [f"--{key.replace('_', '-')}={v}{units.get(key, '')}" for key, v in values.items()]
        return flags + ["--sharded"] * self.sharded


class AliasSettings(Section):
    targets: dict[str, Annotated[float, Field(ge=0, le=10**9)]]

    @field_validator("targets")
    @classmethod
    def _check_weights(cls, targets: dict[str, float]) -> dict[str, float]:
        if not any(targets.values()):
            raise ValueError("at least one model needs a weight above 0")
        return targets


class TenantSettings(Section):
    api_keys: Annotated[dict[str, KeyLabel], BeforeValidator(label_keys)] = Field(repr=False)
    models: Annotated[list[str], Field(min_length=1)] | None = None
    default_model: str | None = None
    system_prompt: Annotated[str, Field(max_length=_LONGEST_SYSTEM_PROMPT)] = ""
    system_prompt_file: File | None = None  # Loading a config puts its text in system_prompt.
    prepend_system_prompt: bool = False
    priority: Literal["interactive", "batch"] = "interactive"
    threads: Threads = 1.0
    max_threads: Threads | None = None
    inter_token_target: Seconds | None = None
    max_streams: Count | None = None
    max_queue_wait: Seconds = 300.0
    max_runtime: Seconds = 600.0
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    tokens_per_day: _TokenBudget | None = None
    tokens_per_month: _TokenBudget | None = None
    thread_hours_per_day: _HourBudget | None = None
    thread_hours_per_month: _HourBudget | None = None
    over_budget: Literal["refuse", "batch"] = "refuse"
    max_input_length: Count | None = None
    max_new_tokens: Count | None = None
    clamp_max_new_tokens: bool = False
    max_reasoning_tokens: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    cache: Literal["disk", "memory", "off"] = "disk"

    @property
    def budgets(self) -> dict[str, float]:
        return {name: limit for name in _BUDGETS if (limit := getattr(self, name))}

    @model_validator(mode="before")
    @classmethod
    def _read_system_prompt(cls, given: Any, info: ValidationInfo) -> Any:
        match given:
            case {"system_prompt_file": _, "system_prompt": _}:
                raise ValueError("system_prompt and system_prompt_file are both set. Keep one")
            case {"system_prompt_file": str(name)} if name:
                try:
                    text = read_text(path := Path(anchor_file(name, info))).strip()
                except UserError as error:
                    raise ValueError(str(error).removesuffix(".")) from None
                if not 0 < len(text) <= _LONGEST_SYSTEM_PROMPT:
                    raise ValueError(f"{path} must hold 1 to {_LONGEST_SYSTEM_PROMPT:,} characters")
                return given | {"system_prompt": text}
        return given

    @model_validator(mode="after")
    def _check_threads(self) -> Self:
        if "threads" in self.model_fields_set and self.threads > (self.max_threads or self.threads):
            raise ValueError(
                f"threads ({self.threads:g}) must not be above max_threads ({self.max_threads:g})"
            )
        return self


class WarmingSettings(Section):
    requests_file: File | None = None
    timeout: Seconds = 60.0
    shadow_fraction: Fraction = 0.25
    disk_budget: Bytes = 8 * 2**30
    retention: Seconds = 7 * 86_400.0


class UsageSettings(Section):
    database: DatabaseEntry | None = Field(default=None, repr=False)
    retention: Seconds = 90 * 86_400.0
    time_zone: TimeZone = "UTC"
    thread_hour_price: Annotated[float, Field(ge=0, le=10**9)] | None = None

    @property
    def zone(self) -> tzinfo:
        return UTC if self.time_zone == "UTC" else ZoneInfo(self.time_zone)


class TlsSettings(Section):
    cert_file: File
    key_file: File

    @property
    def files(self) -> tuple[Path, Path]:
        return Path(self.cert_file), Path(self.key_file)


class Config(Section):
    listen: Address = DEFAULT_ADDRESS
    tls: TlsSettings | None = None
    memory_budget: Bytes | None = None
    drain_timeout: Seconds = 30.0
    allow_anonymous: bool = False
    cors_origins: list[Origin] = Field(default=[])
    admin_keys: KeyDigests = Field(default=[], repr=False)
    router_memory: Bytes = 2**30
    request_memory_limit: Bytes = 2**20
    models: dict[ModelName, ModelSettings] = Field(default={})
    warming: WarmingSettings = WarmingSettings()
    usage: UsageSettings = UsageSettings()
    aliases: dict[ModelName, AliasSettings] = Field(default={})
    tenants: dict[Name, TenantSettings] = Field(default={})

    @property
    def workers(self) -> int:
        return self.router_memory // self.request_memory_limit

    @property
    def served_tenants(self) -> dict[str, TenantSettings]:
        """The configured tenants, or else the anonymous one."""
        return self.tenants or {ANONYMOUS: TenantSettings.model_validate({"api_keys": []})}

    def adapters_of(self, base: str) -> dict[str, str]:
        """Each one's path, by its name."""
        return {name: m.adapter for name, m in self.models.items() if m.adapter and m.base == base}

    @property
    def budgeted_tenants(self) -> list[str]:
        return [name for name, tenant in self.tenants.items() if tenant.budgets]

    def usable_names(self, tenant: str) -> list[str]:
        """The models and aliases that a tenant may use. The first is its default, unless set."""
        own = [name for name, model in self.models.items() if model.dedicated_to == tenant]
        listed = self.tenants[tenant].models if tenant in self.tenants else None
        if listed:
            return list(dict.fromkeys(listed + own))
        names = sorted([*self.models, *self.aliases], key=lambda name: name != "default")
        return list(dict.fromkeys(own + [n for n in names if self.owners(n) <= {tenant}]))

    def owners(self, name: str) -> set[str]:
        """The tenants that a model, or any of an alias's targets, is dedicated to."""
        models = self.aliases[name].targets if name in self.aliases else [name]
        return {owner for model in models if (owner := self.models[model].dedicated_to)}


def check_replacement(old: Config, new: Config) -> None:
    """Refuses a config that is valid, but must not take over from the one that is running."""
    if old.tenants and not new.tenants:
        raise UserError(
            "the new config removes every tenant, which would let anyone in. "
            "Restart warmlane if you mean that."
        )
    if new.listen != old.listen:
        raise UserError(
            f"listen cannot change from {old.listen} to {new.listen} without a restart."
        )
    if new.usage.database != old.usage.database:
        raise UserError("usage.database cannot change without a restart.")
    if old.tls and new.tls and new.tls != old.tls:
        raise UserError(
            "the paths in [tls] cannot change without a restart. To rotate a certificate, "
            "replace the files at the old paths."
        )
    if new.tls != old.tls:
        raise UserError(f"[tls] cannot be turned {'on' if new.tls else 'off'} without a restart.")
