"""One round of one workload, on freshly started servers."""

import contextlib
import statistics
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from benchmarks.restart import restart
from benchmarks.servers import Server, Warmlane
from warmlane_bench.figures import Figure, highest_passing, next_users, speed, throughput
from warmlane_bench.loads import closed_loop
from warmlane_bench.prose import Prose
from warmlane_bench.targets import Request, Target, Trial
from warmlane_bench.workloads import WORKLOADS, chat, single

DEFAULT_SLO = 5.0  # Tokens per second, as in `warmlane bench`.
SWEEP_USERS = 1, 2, 4, 8, 16


@dataclass
class Contender:
    """warmlane, or one of llama-server's set-ups."""

    name: str
    start: Callable[[], contextlib.AbstractAsyncContextManager[Server]]
    rounds: list[list[Figure]] = field(default_factory=list)

    def values(self, name: str) -> list[float]:
        return [f.value for figures in self.rounds for f in figures if f.name == name]

    def median(self, name: str) -> float:
        return statistics.median(self.values(name))


async def run_round(workload: str, contender: Contender, users: int) -> list[Figure]:
    """In its first round, `chat` begins its search at `users` users."""
    if workload == "chat":
        return await _search(contender, users)
    async with contender.start() as server:
        if workload == "restart":
            figures = await restart(server)
        else:
            async with _faultless(server.target) as target:
                runs = WORKLOADS | {"sweep": _sweep, "busy-core": _beside_a_busy_process}
                figures = await runs[workload](target)
        return figures + await _stop_and_account(server)


async def _search(contender: Contender, guess: int) -> list[Figure]:
    guess, stride = (int(contender.rounds[-1][0].value), 1) if contender.rounds else (guess, 2)
    verdicts: dict[int, bool] = {}
    costs: list[Figure] = []
    while users := next_users(verdicts, guess, stride):
        async with contender.start() as server:
            async with _faultless(server.target) as target:
                verdicts[users] = await chat(target, users, DEFAULT_SLO, give_up=True)
            if verdicts[users]:
                costs = await _stop_and_account(server)
        print(f"    {contender.name}: {users} users {'pass' if verdicts[users] else 'miss'}")
    return [Figure("users at the SLO", highest_passing(verdicts.items()), "users"), *costs]


async def _beside_a_busy_process(target: Target) -> list[Figure]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return await single(target)
        finally:
            neighbour.kill()


async def _sweep(target: Target) -> list[Figure]:
    prose = Prose()
    throughputs, speeds = [], []
    for users in SWEEP_USERS:
        requests = [Request(prose.question(30), 48) for _ in range(max(2 * users, 4))]
        replies = await closed_loop(target, requests, users)
        throughputs.append(Figure(f"TP at {users}", throughput(replies), "tokens/s"))
        speeds.append(Figure(f"IS at {users}", statistics.mean(map(speed, replies)), "tokens/s"))
    mean = statistics.mean(figure.value for figure in throughputs)
    return [Figure("mean TP", mean, "tokens/s"), *throughputs, *speeds]


@contextlib.asynccontextmanager
async def _faultless(target: Target) -> AsyncIterator[Target]:
    """A failed request would leave one side with less work than the other."""
    trial = Trial(target)
    yield trial
    for reply in trial.replies:
        if reply.failure:
            raise reply.failure


async def _stop_and_account(server: Server) -> list[Figure]:
    resident = server.resident_bytes()
    if len(resident) > 1:
        resident["all"] = sum(resident.values())
    figures = [Figure(f"resident, {name}", size / 1e6, "MB") for name, size in resident.items()]
    await server.stop()
    stops = server.logged("engine stopped") if isinstance(server, Warmlane) else []
    if step_seconds := sum(record.get("step_seconds", 0) for record in stops):
        share = sum(record["decode_seconds"] for record in stops) / step_seconds
        figures.append(Figure("step time in llama_decode", 100 * share, "%"))
    return figures
