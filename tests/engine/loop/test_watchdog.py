import subprocess
import sys

PROGRAM = """
import asyncio, types
from warmlane_engine.loop.watchdog import exit_if_hung

async def main():
    engine = types.SimpleNamespace(step_began=None)
    watchdog = asyncio.create_task(exit_if_hung(engine, limit_seconds=0.1))
    for engine.step_began in [None] * 30 + list(range(30)):
        await asyncio.sleep(0.01)
    print("idle and stepping were fine", flush=True)
    await watchdog

asyncio.run(main())
"""


def test_an_engine_exits_only_once_one_step_goes_on_and_on():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=60)
    assert result.returncode == 1
    assert result.stdout.startswith(b"idle and stepping") and b"step hung" in result.stdout
