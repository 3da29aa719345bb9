"""What the ledger keeps of one request. It holds no prompt and no answer."""

from typing import NamedTuple

# Shorter prompts take a whole step whatever their length, so they would overstate a token's cost.
LEAST_TIMED_TOKENS = 32
NO_FAULT = "OK", "CANCELLED"


class Record(NamedTuple):
    request_id: str
    time: float  # Of its end, in Unix seconds.
    day: str  # Of that time, in the config's time zone: YYYY-MM-DD.
    tenant: str
    key: str = ""  # The key's name.
    alias: str = ""
    model: str = ""
    adapter: str = ""
    user: str = ""
    rpc: str = ""
    outcome: str = "OK"  # Or else the error's reason, or its gRPC status if it has no reason.
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    reasoning_tokens: int = 0
    generated_tokens: int = 0
    thread_seconds: float = 0
    prompt_thread_seconds: float | None = None  # The part that came before its first token.
    queued_seconds: float | None = None
    first_token_seconds: float | None = None
    total_seconds: float = 0

    @property
    def read_tokens(self) -> int:
        """The prompt's tokens that were not in the cache."""
        return self.prompt_tokens - self.cached_prompt_tokens

    def sums(self) -> dict[str, float]:
        """What it adds to its day's totals."""
        is_timed = self.prompt_thread_seconds and self.read_tokens >= LEAST_TIMED_TOKENS
        return {
            "requests": 1,
            "errors": int(self.outcome not in NO_FAULT),
            "prompt_tokens": self.prompt_tokens,
            "cached_prompt_tokens": self.cached_prompt_tokens,
            "reasoning_tokens": self.reasoning_tokens,
            "generated_tokens": self.generated_tokens,
            "thread_seconds": self.thread_seconds,
            "timed_prompt_tokens": self.read_tokens if is_timed else 0,
            "timed_prompt_seconds": (is_timed and self.prompt_thread_seconds) or 0,
        }
