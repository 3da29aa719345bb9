"""Builds each instruction set's kernels so that they can run on this machine, whatever it is."""

import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from native import compile as native
from tests.processes import tool
from warmlane_engine.backend.kernels import library

HERE = Path(__file__).parent
X86_SETS, ARM_SETS = native.SETS["x86_64"], native.SETS["aarch64"]
SANITIZED = ["-O1", "-fsanitize=address", "-DUNROLLED="]


@dataclass
class Driver:
    """Runs driver.cpp."""

    name: str
    command: list

    def __repr__(self):
        return self.name

    def run(self, kernel, numbers, arrays):
        data = b"".join(array.tobytes() for array in arrays if array is not None)
        command = [*self.command, kernel, *map(str, numbers)]
        result = subprocess.run(command, input=data, capture_output=True, timeout=60)
        assert result.returncode == 0, result.stderr.decode()
        return np.frombuffer(result.stdout, np.float32)


class Builds:
    def __init__(self, new_folder):
        self._new_folder = new_folder

    def driver(self, name):
        folder = self._new_folder(name)
        if name in X86_SETS:
            compiler, built, runner = [*native.compiler(), *SANITIZED], self._x86[name], []
        else:
            compiler, built = [tool("aarch64-linux-gnu-g++"), "-static"], self._arm[name]
            runner = [tool("qemu-aarch64"), "-cpu", "max" if name == "i8mm" else "neoverse-n1"]
        sources = [f"-DSET={name}", HERE / "driver.cpp", built]
        native.run([*compiler, "-std=c++20", *sources, "-o", folder / "driver"])
        return Driver(name, [*runner, folder / "driver"])

    def sanitized_library(self):
        folder = self._new_folder("library")
        objects = [*self._graph.values(), *self._x86.values()]
        built = folder / library.PATH.name
        native.run([*native.compiler(), *SANITIZED, "-shared", *objects, "-o", built])
        return built

    def program_on_graphs(self, source):
        """With the planner, but with no kernels and no hooks."""
        objects = [built for name, built in self._graph.items() if name != "hooks"]
        program = self._new_folder("program") / source.stem
        native.run([*native.compiler(), *SANITIZED, "-std=c++20", source, *objects, "-o", program])
        return program

    @functools.cached_property
    def _graph(self):
        units = [[*SANITIZED, *unit] for unit in native.graph_units()]
        objects = native.compile_units(native.compiler(), units, self._new_folder("graph"))
        return {unit[-1].stem: built for unit, built in zip(units, objects, strict=True)}

    @functools.cached_property
    def _x86(self):
        """Under AddressSanitizer. A set that this CPU lacks has stand-ins for its primitives."""
        present = [name.replace("-", "_") for name in library.instruction_sets()]
        sets = {
            name: [*SANITIZED, *(flags if name in present else _stand_ins(name))]
            for name, flags in X86_SETS.items()
        }
        return self._compile(native.compiler(), sets)

    @functools.cached_property
    def _arm(self):
        return self._compile([tool("aarch64-linux-gnu-g++")], ARM_SETS)

    def _compile(self, compiler, sets):
        objects = native.compile_units(compiler, native.set_units(sets), self._new_folder("sets"))
        return dict(zip(sets, objects, strict=True))


def _stand_ins(name):
    width, halves = 16 if "512" in name else 8, int("vnni" not in name)
    return [f'-DPRIMITIVES="{HERE / "stand_ins.h"}"', f"-DWIDTH={width}", f"-DHALVES={halves}"]
