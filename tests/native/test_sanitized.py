import os
import subprocess
import sys

from native import compile as native
from tests.native.builds import HERE
from warmlane_engine.backend.kernels import library


def test_the_graph_tests_pass_under_address_sanitizer(builds):
    runtimes = [f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so")]
    env = {
        "LD_PRELOAD": " ".join(native.run([*native.compiler(), r]).strip() for r in runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python's own would be reported.
        "SANITIZED_LIBRARY": str(builds.sanitized_library()),
    }
    best = library.instruction_sets()[0]
    command = [sys.executable, "-m", "pytest", "-sq", f"-k={best}", HERE / "test_graphs.py"]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
