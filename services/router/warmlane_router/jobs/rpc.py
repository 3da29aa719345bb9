"""What the router knows about one open RPC, for its log line, span and metrics."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from opentelemetry.trace import INVALID_SPAN, Span

from warmlane_router.admission.accounts import Account, Ticket


@dataclass
class Rpc:
    deadline: float | None  # On the monotonic clock, like `arrived`.
    arrived: float = field(default_factory=time.monotonic)
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    span: Span = INVALID_SPAN
    log_fields: dict[str, object] = field(default_factory=dict)  # Never a caller's own text.
    standbys: Sequence[str] = ()  # The models that its alias keeps warm at weight 0.
    thread_seconds: float = 0  # The router's side work on this request.
    # Takes workers for an answer of so many bytes, or raises RequestError.
    fit_answer: Callable[[int], None] = lambda size_bytes: None
    is_metered: bool = False  # It gets a record in the ledger, with the fields below.
    key_name: str = ""
    alias: str = ""
    adapter: str = ""  # Its digest.
    user: str = ""
    ticket: Ticket | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # By the fields of Timings.
    prompt_thread_seconds: float | None = None  # Its compute until its first token.
    # These become metric labels, so they hold only names from the config.
    account: Account | None = None
    model: str = ""
    operation: str = ""  # As the GenAI conventions name it, for an RPC that runs a model.

    def bill(self, seconds: float) -> None:
        assert self.account
        self.account.thread_seconds.add(seconds, time.monotonic())
        self.thread_seconds += seconds
        self.log_fields["thread_seconds"] = round(self.thread_seconds, 4)

    @property
    def gen_ai(self) -> dict[str, str]:
        attributes = {"gen_ai.response.model": self.model} if self.model else {}
        if self.operation:
            attributes["gen_ai.operation.name"] = self.operation
            attributes["gen_ai.provider.name"] = "warmlane"
        return attributes
