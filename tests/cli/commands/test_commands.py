import re
import subprocess
import sys

import pytest

from tests.processes import free_address, warmlane


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "warmlane_cli", "up", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--listen" in result.stdout
    assert not re.search(r"\| +(grpc|numpy|llama_cpp|structlog)$", result.stderr, re.M)


@pytest.mark.parametrize(
    ("command", "needed", "slow"),
    [
        ("up --http=nowhere", "warmlane_cli.supervisor.stack", "grpc|numpy|rich.console"),
        ("engine --model=m --listen=nowhere", "warmlane_engine.main", "gguf|rich.console"),
    ],
)
def test_a_service_starts_without_the_slow_imports_that_it_does_not_need(command, needed, slow):
    arguments = [sys.executable, "-X", "importtime", "-m", "warmlane_cli", *command.split()]
    imported = subprocess.run(arguments, capture_output=True, text=True, check=False).stderr
    assert re.search(rf"\| +{needed}$", imported, re.M)
    assert not re.search(rf"\| +({slow})$", imported, re.M)


def test_init_writes_a_config_that_check_accepts_and_never_overwrites_one(tmp_path, model_path):
    assert warmlane("init", model_path, cwd=tmp_path).returncode == 0
    report = warmlane("check", cwd=tmp_path).stdout
    assert re.search(r"max_total_tokens +8192", report)
    assert "720 MiB of KV cache" in report
    again = warmlane("init", model_path, cwd=tmp_path)
    assert (again.returncode, again.stderr.count("\n")) == (1, 1)


def test_check_does_not_download(tmp_path):
    (tmp_path / "warmlane.toml").write_text('[models.a]\nsource = "some/model"')
    assert "warmlane pull some/model" in warmlane("check", cwd=tmp_path).stdout


def test_a_bad_config_is_one_line(tmp_path):
    (tmp_path / "warmlane.toml").write_text('[models.a]\nsorce = "some/model"')
    result = warmlane("check", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        "error: warmlane.toml: models.a.sorce is not a setting. Did you mean source?\n",
    )


def test_pull_prints_the_path_last(model_path):
    assert warmlane("pull", model_path).stdout == f"{model_path}\n"


def test_generate_says_when_nothing_listens():
    result = warmlane("generate", "hello", "--address", free_address())
    assert result.returncode == 1
    assert result.stderr.startswith("error: no router answers at")
