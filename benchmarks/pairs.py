"""Compares two ways of doing the same work, when they differ by less than the machine's noise."""

import random
import statistics
from collections.abc import Awaitable, Callable, Mapping

Run = Callable[[], Awaitable[float]]


async def compare_in_pairs(runs: Mapping[str, Run], pairs: int, unit: str) -> None:
    """Prints the second run's figure divided by the first's. Adjacent runs see similar noise."""
    figures: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(pairs):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            figures[name].append(await runs[name]())
    for name, values in figures.items():
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"{name}: {statistics.median(values):.1f} {unit} ({spread})")
    ratios = [second / first for first, second in zip(*figures.values(), strict=True)]
    medians = (statistics.median(random.Random(n).choices(ratios, k=pairs)) for n in range(1000))
    low, *_, high = statistics.quantiles(medians, n=20)
    print(
        f"median ratio of {pairs} pairs: {statistics.median(ratios):.3f} "
        f"(90% of resampled runs: {low:.3f} to {high:.3f})"
    )
