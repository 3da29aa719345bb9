import json
import subprocess
import sys

import pytest
import structlog

from warmlane_common.errors import UserError
from warmlane_engine.backend.kernels import choice, ggml, library, race
from warmlane_engine.backend.kernels.library import STOCK_KERNELS, Kernels


@pytest.fixture
def choose(best_kernels, tmp_path, monkeypatch):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    library.activate(STOCK_KERNELS)
    library.load.cache_clear()
    yield lambda: choice.use_best_kernels(2, tmp_path / "cache")
    monkeypatch.undo()
    library.activate(best_kernels)


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(choice, "_TIMED_SETS", ())


def test_the_variable_forces_any_set_that_the_cpu_has(choose, monkeypatch):
    for name in *library.instruction_sets(), "stock":
        monkeypatch.setenv(choice.VARIABLE, name)
        assert choose().name == library.active().name == name
    monkeypatch.setenv(choice.VARIABLE, "sse2")
    with pytest.raises(UserError, match=r'WARMLANE_KERNELS is "sse2", but .* only .*, stock'):
        choose()


@pytest.mark.parametrize(
    ("fault", "words"),
    [("missing", "compiler"), ("damaged", "cannot load"), ("other llama.cpp", "abc1234")],
)
def test_where_ours_cannot_run_the_stock_kernels_do_and_the_log_says_why(
    choose, monkeypatch, tmp_path, fault, words
):
    if fault == "other llama.cpp":
        monkeypatch.setattr(ggml, "version", lambda: (library.PINNED_GGML, "abc1234"))
    else:
        monkeypatch.setattr(library, "PATH", tmp_path / "library.so")
    if fault == "damaged":
        library.PATH.write_text("not a library")
    with structlog.testing.capture_logs() as logs:
        assert choose() == STOCK_KERNELS
    assert words in logs[0]["reason"]
    monkeypatch.setenv(choice.VARIABLE, "avx2")
    with pytest.raises(UserError, match=words):
        choose()


def test_a_withdrawn_layout_is_offered_no_more_and_amx_never_is():
    program = """
from warmlane_engine.backend.kernels import ggml, library
library.activate(library.STOCK_KERNELS)
print(*ggml.extra_buffer_types())
ggml.withdraw_buffer_type("CPU_REPACK")
print(*ggml.extra_buffer_types())"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"CPU_REPACK\n\n"


def test_a_cpu_that_we_have_not_timed_races_once(choose, untimed, tmp_path, monkeypatch):
    monkeypatch.setattr(race, "_ROUNDS", 1)
    with structlog.testing.capture_logs() as logs:
        first, second = choose(), choose()
    (timed,) = logs
    assert first == second
    assert first.weight_types == tuple(t for t in library.WEIGHT_TYPES if timed["speedups"][t] >= 1)
    (record,) = tmp_path.glob("cache/kernels/*.json")
    assert json.loads(record.read_text())["format_version"] == 1


@pytest.mark.parametrize("cache", ["writable", "unwritable"])
def test_only_the_kernels_that_win_are_used(choose, untimed, monkeypatch, tmp_path, cache):
    def seconds(name):
        if library.active() == STOCK_KERNELS:
            return 2
        return 1 if name in winning else 3

    def products(kind):
        """Q4_0 always wins on average, and loses on a single token."""
        if kind == "Q4_0" and library.active() != STOCK_KERNELS:
            return [3, 0.5]
        return [seconds(kind)] * 2

    if cache == "unwritable":
        (tmp_path / "cache").touch()
    monkeypatch.setattr(race, "product_seconds", lambda kind, *_: products(kind))
    monkeypatch.setattr(race, "attention_seconds", lambda *_: seconds("attention"))
    winning = ["Q6_K", "attention"]
    assert choose() == Kernels(library.instruction_sets()[0], ("Q6_K",), attention=True)
    for record in tmp_path.glob("cache/kernels/*.json"):
        record.write_text('{"format_version": 1, "weight_ty')
    winning = []
    assert choose() == STOCK_KERNELS
