"""The named workloads. Each drives a server and returns its figures, the main one first."""

import asyncio
import difflib
import statistics
from collections.abc import Awaitable, Callable

from warmlane_bench.figures import Figure, allowed_misses, speed, throughput, worst_pause_seconds
from warmlane_bench.loads import attempt, closed_loop, in_background, keep_open
from warmlane_bench.prose import Prose
from warmlane_bench.targets import Reply, Request, Target
from warmlane_common.errors import UserError

CHAT_TURNS = 3
_CHAT_TOKENS = 32
_MAX_WAIT_SECONDS = 20.0  # Some servers never answer the quiet tenant.
_BEGUN_WORDS = 16
_LIVE_TOKENS = 2000  # Three of these and the long prompt still fit in a context of 8,192.


async def single(target: Target) -> list[Figure]:
    prose = Prose()
    requests = [Request(prose.question(12), 48) for _ in range(12)]
    return [_throughput(await closed_loop(target, requests, users=1))]


async def crowd(target: Target, sampled: bool = False) -> list[Figure]:
    prose = Prose()
    requests = [Request(prose.question(30), 48, sampled=sampled) for _ in range(32)]
    return [_throughput(await closed_loop(target, requests, users=16))]


async def shared(target: Target) -> list[Figure]:
    prose = Prose()
    systems = [prose.instructions(600) for _ in range(2)]
    requests = [Request(systems[n % 2] + prose.question(12), 16) for n in range(32)]
    return [_throughput(await closed_loop(target, requests, users=16))]


async def read(target: Target) -> list[Figure]:
    """Tokens that came from a cache are not counted."""
    prose = Prose()
    requests = [Request(prose.question(250), 1) for _ in range(6)]
    replies = [reply for reply in await closed_loop(target, requests, users=1) if reply.finished]
    tokens = sum(reply.prompt_tokens - (reply.cached_tokens or 0) for reply in replies)
    seconds = sum(reply.first_token_seconds for reply in replies)
    return [Figure("prompt speed", tokens / seconds if replies else 0, "tokens/s")]


async def stall(target: Target) -> list[Figure]:
    prose = Prose()
    streams = [Reply() for _ in range(3)]

    async def until_each(condition: Callable[[Reply], bool]) -> None:
        while behind := [stream for stream in streams if not condition(stream)]:
            for stream in behind:
                if stream.failure:
                    raise stream.failure
                if stream.finished:
                    raise UserError(
                        "stall needs 3 streams that outlast a long prompt, but one ended after "
                        f"{stream.generated_tokens:,} tokens. The server must run 4 requests at "
                        "once and honour ignore_eos."
                    )
            await asyncio.sleep(0.05)

    jobs = (attempt(target, Request(prose.question(12), _LIVE_TOKENS), each) for each in streams)
    async with in_background(jobs):
        await until_each(lambda stream: len(stream.arrivals) >= 8)
        long = await target.ask(prose.question(900), 1)
        await until_each(lambda stream: stream.arrivals[-1] > long.arrivals[0])
    pause_seconds = worst_pause_seconds(streams, long.sent, long.arrivals[0])
    return [
        Figure("worst pause", 1000 * pause_seconds, "ms"),
        Figure("long prompt's first token", 1000 * long.first_token_seconds, "ms"),
    ]


async def neighbour(target: Target) -> list[Figure]:
    prose = Prose()
    questions = [prose.question(12) for _ in range(5)]
    waits = []
    async with keep_open(target, prose, "a", streams=32, words=60, tokens=48):
        for question in questions:
            await asyncio.sleep(1)
            try:
                async with asyncio.timeout(_MAX_WAIT_SECONDS):
                    waits.append((await target.ask(question, 1, tenant="b")).first_token_seconds)
            except TimeoutError:
                waits.append(_MAX_WAIT_SECONDS)
    return [Figure("quiet tenant's first token", 1000 * statistics.mean(waits), "ms")]


async def edit(target: Target) -> list[Figure]:
    """The second figure shows whether the model really did copy."""
    prose = Prose()
    passages = [prose.take(150) for _ in range(3)]
    # A word is at least a token, so no answer runs past the end of its passage.
    replies = [await target.ask(_with_copy_begun(text), 150 - _BEGUN_WORDS) for text in passages]
    copied = statistics.mean(map(copied_share, passages, (reply.text for reply in replies)))
    return [_throughput(replies), Figure("answer copied", 100 * copied, "%")]


def _with_copy_begun(text: str) -> str:
    """Begins the copy, which keeps a small model copying better than an instruction does."""
    return f"{text}\n\n{' '.join(text.split()[:_BEGUN_WORDS])}"


def copied_share(passage: str, answer: str) -> float:
    """The share of the answer's words that follow the passage in order."""
    words = answer.split()
    blocks = difflib.SequenceMatcher(None, passage.split(), words, False).get_matching_blocks()
    return sum(block.size for block in blocks) / max(len(words), 1)


async def chat(target: Target, users: int, slo: float, give_up: bool = False) -> bool:
    """Whether 90% of requests get `slo` tokens/s. `give_up` stops once they no longer can."""
    prose = Prose()
    systems = [prose.instructions(300) for _ in range(2)]
    scripts = [[prose.question(30) for _ in range(CHAT_TURNS)] for _ in range(users)]
    misses: set[tuple[int, int]] = set()

    def slo_missed() -> bool:
        return len(misses) > allowed_misses(users * CHAT_TURNS)

    def miss(user: int, turn: int) -> None:
        misses.add((user, turn))
        if give_up and slo_missed():
            for task in conversations:
                task.cancel()

    async def converse(user: int) -> None:
        messages = systems[user % 2]
        for turn, question in enumerate(scripts[user]):
            late = asyncio.get_running_loop().call_later(_CHAT_TOKENS / slo, miss, user, turn)
            reply = await attempt(target, Request(messages + question, _CHAT_TOKENS))
            late.cancel()
            if reply.failure or speed(reply) < slo:
                miss(user, turn)
            if not reply.failure:
                messages = [*messages, *question, {"role": "assistant", "content": reply.text}]

    async with in_background(map(converse, range(users))) as conversations:
        await asyncio.wait(conversations)
        return not slo_missed()


def _throughput(replies: list[Reply]) -> Figure:
    return Figure("throughput", throughput(replies), "tokens/s")


# All but `chat`, whose figure takes a search over several trials.
WORKLOADS: dict[str, Callable[[Target], Awaitable[list[Figure]]]] = {
    "single": single,
    "crowd": crowd,
    "crowd-sampled": lambda target: crowd(target, sampled=True),
    "shared": shared,
    "read": read,
    "stall": stall,
    "neighbour": neighbour,
    "edit": edit,
}
