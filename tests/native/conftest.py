import os
from pathlib import Path

import pytest

from tests.native.builds import ARM_SETS, X86_SETS, Builds
from warmlane_engine.backend.kernels import library

if sanitized := os.environ.get("SANITIZED_LIBRARY"):  # Set by test_sanitized.py for its child.
    library.PATH = Path(sanitized)


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    return Builds(tmp_path_factory.mktemp)


@pytest.fixture(scope="session", params=[*X86_SETS, *ARM_SETS])
def driver(request, builds):
    return builds.driver(request.param)


@pytest.fixture(scope="module", params=library.instruction_sets())
def kernels(request, best_kernels):
    """Each set that this CPU has, from the installed library."""
    library.activate(kernels := library.Kernels(request.param), packing_threads=3)
    yield kernels
    library.activate(best_kernels)
