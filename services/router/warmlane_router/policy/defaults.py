"""Fills in what the config sets for a request, from its model and its tenant."""

from warmlane.v1 import inference_pb2 as api
from warmlane_common.config.schema import ModelSettings, SamplingSettings
from warmlane_common.requests import Request
from warmlane_router.policy.tenants import Tenant


def apply_defaults(request: Request, model: ModelSettings | None, tenant: Tenant) -> None:
    """`model` is None while a model that has left the config still serves."""
    if isinstance(request, api.GenerateRequest | api.TokenizeRequest):
        tenant.opening.add_to(request)
    if isinstance(request, api.GenerateRequest | api.EmbedRequest | api.RerankRequest):
        request.truncate |= bool(model and model.truncate)
    if isinstance(request, api.GenerateRequest):
        _fill_sampling(request, model.sampling if model else SamplingSettings())
        if (limit := tenant.settings.max_reasoning_tokens) is not None:
            has_own = request.HasField("max_reasoning_tokens")
            request.max_reasoning_tokens = min(
                limit, request.max_reasoning_tokens if has_own else limit
            )


def _fill_sampling(request: api.GenerateRequest, sampling: SamplingSettings) -> None:
    defaults = sampling.model_dump(exclude_none=True)
    if request.HasField("default_temperature"):
        defaults.setdefault("temperature", request.default_temperature)
    given = {field.name for field, _ in request.sampling.ListFields()}
    for name in defaults.keys() - given:
        setattr(request.sampling, name, defaults[name])
