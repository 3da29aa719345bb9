import subprocess
import sys

CASES = """
import os, subprocess
def test_plain(): assert os.environ["HF_HUB_OFFLINE"]
def test_process(): subprocess.run(["false"], check=True)
def test_model(model_path): assert False
"""


def test_a_fast_run_leaves_out_processes_and_models(tmp_path, pytestconfig):
    (cases := tmp_path / "test_cases.py").write_text(CASES)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--fast", cases]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "1 passed, 1 skipped, 1 deselected" in result.stdout
