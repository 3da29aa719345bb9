"""Reads from a config whose prompts may be kept, and which models a tenant uses."""

from warmlane.v1.inference_pb2 import GenerateRequest, Message
from warmlane_common.config.schema import Config


def cache_of(config: Config, tenant: str) -> str:
    settings = config.served_tenants.get(tenant)
    return settings.cache if settings else "off"


def models_behind(config: Config, name: str) -> list[str]:
    """An alias's targets of weight 0 count too: they are about to get traffic."""
    return list(config.aliases[name].targets) if name in config.aliases else [name]


def may_use(config: Config, tenant: str, model: str) -> bool:
    return any(model in models_behind(config, name) for name in config.usable_names(tenant))


def minimal_chat(system_prompt: str = "") -> GenerateRequest:
    """The shortest chat that templates accept. Replaying it caches the system prompt."""
    system = [Message(role="system", content=system_prompt)] if system_prompt else []
    return GenerateRequest(messages=[*system, Message(role="user", content="Hi")])
