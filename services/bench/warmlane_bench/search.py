"""Finds the most users that a server can take, in few trials."""

from collections.abc import Mapping

MAX_USERS = 4096


def next_users(verdicts: Mapping[int, bool], guess: int = 1, stride: int = 1) -> int | None:
    """The number of users to try next, or None once the answer is known.

    It leaves `guess` in strides that double until the verdict changes, and then bisects. So a
    right guess takes two trials.
    """
    if not verdicts:
        return max(guess, 1)
    low = max((users for users, passed in verdicts.items() if passed), default=0)
    high = min((users for users, passed in verdicts.items() if not passed), default=MAX_USERS + 1)
    if high - low <= 1:
        return None
    step = stride << (len(verdicts) - 1)
    if all(verdicts.values()):
        return min(low + step, MAX_USERS)
    if not any(verdicts.values()):
        return max(high - step, 1)
    return (low + high) // 2
