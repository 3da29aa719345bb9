"""Fills in what the config sets for a request, from its model and its tenant."""

from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_common.config.schema import SamplingSettings, TenantSettings


def apply_defaults(
    request: GenerateRequest, sampling: SamplingSettings, tenant: TenantSettings
) -> None:
    defaults = sampling.model_dump(exclude_none=True)
    if request.HasField("default_temperature"):
        defaults.setdefault("temperature", request.default_temperature)
    given = {field.name for field, _ in request.sampling.ListFields()}
    for name in defaults.keys() - given:
        setattr(request.sampling, name, defaults[name])
    if (limit := tenant.max_reasoning_tokens) is not None:
        has_own = request.HasField("max_reasoning_tokens")
        request.max_reasoning_tokens = min(
            limit, request.max_reasoning_tokens if has_own else limit
        )
