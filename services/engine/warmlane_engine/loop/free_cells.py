"""Decides when the memory of free KV cells goes back to the system."""

PERIOD_SECONDS = 15.0
_LEAST_CELLS = 256


class FreeCells:
    """Cells count as free once a whole period has passed without a need for them."""

    def __init__(self) -> None:
        self._resident = self._needed = 0
        self._review_at = 0.0

    def are_due(self, used_cells: int, now: float) -> bool:
        """Call it after each step, and at least once a period."""
        self._needed = max(self._needed, used_cells)
        self._resident = max(self._resident, used_cells)
        if now < self._review_at:
            return False
        if is_due := self._resident - self._needed >= max(_LEAST_CELLS, self._resident // 8):
            self._resident = used_cells
        self._needed, self._review_at = used_cells, now + PERIOD_SECONDS
        return is_due
