"""warmlane as users install it: away from this checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

from tests.chats import CAPITAL
from tests.processes import Stack, warmlane
from warmlane.client import Client

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def pip(environment, *arguments):
    return run(sys.executable, "-m", "pip", "--python", environment / "bin/python", *arguments)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository that holds this checkout as it stands."""
    folder = tmp_path_factory.mktemp("source")
    run("git", "init", "--quiet", folder)
    run("git", "--git-dir", folder / ".git", "--work-tree", ROOT, "add", ".", cwd=ROOT)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-m.",
        cwd=folder,
    )
    run("git", "reset", "--hard", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Empty but for our compiled llama.cpp, which pip would take minutes to build again."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site_packages,) = folder.glob("lib/*/site-packages")
    for part in Path(llama_cpp.__file__).parents[1].glob("llama_cpp*"):
        shutil.copytree(part, site_packages / part.name)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git", "git, with no compiler"])
def test_an_installed_warmlane_serves(
    origin, source, environment, tmp_path, model_table, monkeypatch
):
    has_compiler = "no compiler" not in origin
    if not has_compiler:
        monkeypatch.setenv("CXX", "no-such-compiler")
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    pip(environment, "uninstall", "--yes", "warmlane")
    pip(environment, "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement)
    options = {"config": f"[models.a]\n{model_table}", "executable": environment / "bin/warmlane"}
    with Stack(tmp_path, **options) as stack, Client(stack.address) as client:
        assert "Paris" in client.generate(**CAPITAL).text
        (loaded,) = stack.logs("engine loaded")
        assert (loaded["kernels"] != "stock") == loaded["own_kernels"] == has_compiler
        assert bool(stack.logs("running on stock kernels")) != has_compiler
        status = warmlane("status", "--state-dir", stack.state_dir).stdout
        assert "KERNELS" in status and f"  {loaded['kernels']}\n" in status


def test_the_client_works_alone_on_the_oldest_grpcio_and_protobuf(source, stack, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    oldest = ["grpcio==1.66.2", "protobuf==5.27.2"] if sys.version_info < (3, 14) else []
    pip(tmp_path, "install", "--no-compile", source / "protos", *oldest)
    assert "llama" not in pip(tmp_path, "list")
    program = f"""
from warmlane.client import Client
with Client("{stack.address}") as client:
    for chunk in client.stream(**{CAPITAL}):
        print(chunk.text, end="")
"""
    assert "Paris" in run(tmp_path / "bin/python", "-c", program, cwd=tmp_path)
