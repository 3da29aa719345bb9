import os
from pathlib import Path

import pytest

from tests.native.builds import ARM_SETS, X86_SETS, Builds
from warmlane_engine.backend import kernel_library

if library := os.environ.get("SANITIZED_LIBRARY"):  # Set by test_sanitized.py for its child.
    kernel_library.PATH = Path(library)


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    return Builds(tmp_path_factory.mktemp)


@pytest.fixture(scope="session", params=[*X86_SETS, *ARM_SETS])
def driver(request, builds):
    return builds.driver(request.param)


@pytest.fixture(scope="module", params=kernel_library.instruction_sets())
def kernels(request, best_kernels):
    """Each set that this CPU has, from the installed library."""
    kernel_library.activate(kernels := kernel_library.Kernels(request.param), packing_threads=3)
    yield kernels
    kernel_library.activate(best_kernels)
