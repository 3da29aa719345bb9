"""Kills and freezes the processes that a soak has started, and brings them back."""

import signal
import time
from collections import Counter
from dataclasses import dataclass

# One engine and one router are never killed, so that their memory has the whole run to grow.
FAULTS = {
    "engine-a": ["freeze"],
    "engine-b": ["kill", "freeze"],
    "router-b": ["kill"],
    "postgres": ["kill", "freeze"],
    "warmer": ["kill", "freeze"],
    "valkey": ["kill", "freeze"],
    "collector": ["kill", "freeze"],
}


@dataclass
class Outage:
    router: str
    start: float  # In Unix seconds.
    end: float = 0


class Faults:
    def __init__(self, cluster, collector, postgres, draws):
        self.outages, self._postgres = [], postgres
        self.counts, self.problems = Counter(), []
        self._cluster, self._draws = cluster, draws
        self._others = {"valkey": cluster.valkey, "collector": collector, "postgres": postgres}

    def run_until(self, end, kills_services):
        """Each round strikes one or two processes, but never both engines."""
        while time.monotonic() < end:
            time.sleep(self._draws.uniform(2, 10))
            names = self._draws.sample(list(FAULTS), self._draws.randint(1, 2))
            names = names[:1] if set(names) == {"engine-a", "engine-b"} else names
            struck = {name: self._draws.choice(FAULTS[name]) for name in names}
            if not kills_services:
                struck |= dict.fromkeys(struck.keys() - self._others.keys(), "freeze")
                struck.pop("router-b", None)
            try:
                for name, fault in struck.items():
                    self._strike(name, fault)
                time.sleep(self._draws.uniform(1, 25))
            finally:
                for name, fault in struck.items():
                    self._mend(name, fault)
            self._cluster.wait_until_whole()
            if "router-b" in struck:
                self.outages[-1].end = time.time()

    def _strike(self, name, fault):
        if self._process(name).poll() is not None:
            self.problems.append(f"{name} ended by itself")
        if name == "router-b":
            self.outages.append(Outage(name, time.time()))
        self._signal(name, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        self.counts[f"{name}: {fault}"] += 1

    def _mend(self, name, fault):
        if fault == "freeze":
            self._signal(name, signal.SIGCONT)
            return
        self._process(name).wait()
        if name in self._others:
            self._others[name].start()
        else:
            self._cluster.start(name)

    def _signal(self, name, number):
        send = self._postgres.signal_all if name == "postgres" else self._process(name).send_signal
        send(number)

    def _process(self, name):
        return (self._others.get(name) or self._cluster.services[name]).process
