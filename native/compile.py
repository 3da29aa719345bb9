"""Compiles the kernel library. It needs only a C++20 compiler: CXX, or else `c++`."""

import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NATIVE = Path(__file__).parent
LIBRARY = "services/engine/warmlane_engine/backend/kernels/libwarmlane_kernels.so"

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mpopcnt"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
SETS = {
    "x86_64": {
        "avx2": _AVX2,
        "avx_vnni": [*_AVX2, "-mavxvnni"],
        "avx512": _AVX512,
        "avx512_vnni": [*_AVX512, "-mavx512vnni"],
    },
    "aarch64": {
        "dotprod": ["-march=armv8.2-a+dotprod"],
        "i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
    },
}
MACHINE = platform.machine().replace("arm64", "aarch64")

# If the compiler chose which operations to fuse, a result could vary with the batch size.
FLAGS = ["-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
FLAGS += ["-fPIC", "-fvisibility=hidden", "-pthread"]


class CompileError(Exception):
    """Carries the compiler's error output."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compile_library(target: Path) -> None:
    if MACHINE not in SETS:
        raise CompileError(f"there are no kernels for {MACHINE}")
    with tempfile.TemporaryDirectory() as folder:
        units = [*set_units(SETS[MACHINE]), *graph_units()]
        objects = compile_units(compiler(), units, Path(folder))
        # The linker keeps the first copy of an inline function, so that copy must run on any CPU.
        run([*compiler(), *FLAGS, "-shared", *reversed(objects), "-o", target])


def set_units(sets: dict[str, list[str]]) -> list[list[str | Path]]:
    return [[*flags, f"-DSET={name}", NATIVE / "sets/set.cpp"] for name, flags in sets.items()]


def graph_units() -> list[list[str | Path]]:
    return [[source] for source in sorted(NATIVE.glob("ggml/*.cpp"))]


def compile_units(
    command: Sequence[str], units: Iterable[Sequence[str | Path]], folder: Path
) -> list[Path]:
    """Each unit is a source file with its own flags. Returns the object files, in order."""

    # GCC would move each product to where its sum is used, and run out of registers.
    tuning = [] if "clang" in run([*command, "--version"]) else ["-fno-tree-ter"]

    def compile_unit(number: int, unit: Sequence[str | Path]) -> Path:
        run([*command, *FLAGS, *tuning, *unit, "-c", "-o", (target := folder / f"{number}.o")])
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda job: compile_unit(*job), enumerate(units)))


def run(command: Sequence[str | Path]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode:
        raise CompileError(result.stderr)
    return result.stdout
