"""Scales a measured number of users up or down to the number that has to be served."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    users: int
    cores: int  # Of the server that is measured.
    engines: int = 1


@dataclass(frozen=True)
class Sizing:
    workload: str
    users: int
    cores: int
    engines: int
    is_upper_bound: bool  # The measured server may take more users than were tried.

    def __str__(self) -> str:
        need = "need at most" if self.is_upper_bound else "need about"
        machines = f"{self.cores:,} core(s), in {self.engines:,} engine(s) of the measured size"
        return f"{self.workload}: {self.users:,} users {need} {machines}"


def size(target: Target, workload: str, served_users: int, is_limit: bool) -> Sizing:
    """Only whole engines are added: a larger or smaller one would not scale in proportion."""
    engines = math.ceil(target.users * target.engines / served_users)
    cores = math.ceil(engines * target.cores / target.engines)
    return Sizing(workload, target.users, cores, engines, is_upper_bound=not is_limit)
