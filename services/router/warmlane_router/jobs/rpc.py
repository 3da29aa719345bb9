"""What the router knows about one open RPC, for its log line, span and metrics."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from opentelemetry.trace import INVALID_SPAN, Span

from warmlane_router.admission.accounts import Account


@dataclass
class Rpc:
    deadline: float | None  # On the monotonic clock, like `arrived`.
    arrived: float = field(default_factory=time.monotonic)
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    span: Span = INVALID_SPAN
    log_fields: dict[str, object] = field(default_factory=dict)  # Never a caller's own text.
    standbys: Sequence[str] = ()  # The models that its alias keeps warm at weight 0.
    # These become metric labels, so they hold only names from the config.
    account: Account | None = None
    model: str = ""
    operation: str = ""  # As the GenAI conventions name it, for an RPC that runs a model.

    @property
    def gen_ai(self) -> dict[str, str]:
        attributes = {"gen_ai.response.model": self.model} if self.model else {}
        if self.operation:
            attributes["gen_ai.operation.name"] = self.operation
            attributes["gen_ai.provider.name"] = "warmlane"
        return attributes
