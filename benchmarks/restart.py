"""The `restart` workload, which restarts its server and so cannot be in `warmlane bench`."""

import statistics

from benchmarks.servers import Server
from warmlane_bench.figures import Figure
from warmlane_bench.prose import Prose


async def restart(server: Server) -> list[Figure]:
    prose = Prose()
    system = prose.instructions(600)

    async def first_token_ms() -> float:
        return 1000 * (await server.target.ask(system + prose.question(12), 16)).first_token_seconds

    for _ in range(4):
        await first_token_ms()
    await server.restart()
    first, *steady = [await first_token_ms() for _ in range(4)]
    return [
        Figure("first token", first, "ms"),
        Figure("steady first token", statistics.median(steady), "ms"),
        Figure("start-up", server.startup_seconds, "s"),
    ]
