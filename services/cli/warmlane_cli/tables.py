"""Tables whose rows are never wrapped or cut, so that grep and awk can read them."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], numbers: range = range(0)) -> str:
    """The columns in `numbers` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    styles = [f"{'>' if n in numbers else '<'}{width or ''}" for n, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, styles)).rstrip() for row in rows)
