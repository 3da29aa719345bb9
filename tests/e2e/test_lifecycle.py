"""Starting, failing to start, and stopping."""

import shutil

import grpc
import psutil
import pytest

from tests.chats import CAPITAL, ENDLESS, count_to, counted, text_of
from tests.processes import Service, Stack, free_address, health, wait_until, warmlane
from warmlane.client import Client, WarmlaneError


def failure_of_up(tmp_path, *arguments):
    result = warmlane("up", "--state-dir", tmp_path / "state", *arguments)
    assert result.returncode == 1
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("{")]
    return line


def test_a_taken_port_is_one_line(stack, tmp_path, model_path):
    line = failure_of_up(tmp_path, "--model", model_path, "--listen", stack.address)
    assert line == f"error: cannot listen on {stack.address}: Address already in use."


def test_a_state_folder_serves_one_stack(stack, model_path):
    line = failure_of_up(stack.folder, "--model", model_path, "--listen", free_address())
    assert "another warmlane is using" in line


@pytest.mark.parametrize(
    ("kept", "message"),
    [(None, "model.gguf"), (0, "not a GGUF file"), (10**4, "truncated"), (10**7, "truncated")],
)
def test_a_bad_model_is_one_line(tmp_path, model_path, kept, message):
    path = tmp_path / "model.gguf"
    if kept is not None:
        path.write_bytes(model_path.read_bytes()[:kept] or b"<html>")
    assert message in failure_of_up(tmp_path, "--model", path, "--listen", free_address())


def test_a_budget_too_small_for_the_model_is_one_line(tmp_path, model_path):
    (tmp_path / "config").write_text('memory_budget = "100MB"')
    flags = ["--config", tmp_path / "config", "--model", model_path, "--listen", free_address()]
    assert "memory_budget" in failure_of_up(tmp_path, *flags)


def test_sigterm_finishes_open_streams_and_exits_zero(tmp_path, model_table):
    deep = tmp_path / ("a-folder-whose-path-is-too-long-for-a-unix-socket" * 3)
    with (
        Stack(deep, "--sample", config=f"[models.default]\n{model_table}") as stack,
        Client(stack.address) as client,
    ):
        assert "tokens/s" in stack.stderr and "blue" in stack.stdout.split("?")[1]
        children = stack.children()
        stream = client.stream(**count_to(80))
        first = next(stream)
        stack.process.terminate()
        wait_until(lambda: health(stack.address) == "NOT_SERVING")
        with pytest.raises(WarmlaneError, match="UNAVAILABLE: this router is shutting down"):
            client.generate(**CAPITAL)
        assert text_of([first, *stream]) == counted(80)
        assert stack.process.wait(60) == 0
    assert not any(child.is_running() for child in children)
    assert "Traceback" not in stack.stderr


def test_a_stream_that_outlasts_the_drain_is_aborted(tmp_path, model_table):
    config = f'drain_timeout = "100ms"\n[models.default]\n{model_table}'
    with Stack(tmp_path, config=config) as stack, Client(stack.address) as client:
        stream = client.stream(**ENDLESS)
        next(stream)
        stack.process.terminate()
        with pytest.raises(WarmlaneError) as error:
            list(stream)
        assert error.value.code == grpc.StatusCode.ABORTED
        assert stack.process.wait(60) == 0


def test_no_child_outlives_a_killed_up(tmp_path, model_table):
    with Stack(tmp_path, config=f"[models.default]\n{model_table}") as stack:
        children = stack.children()
        assert len(children) >= 3
        stack.process.kill()

        def gone(child):
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(lambda: all(map(gone, children)))


def test_a_router_alone_needs_an_engine(model_path):
    result = warmlane("router", "--model", model_path, "--listen", free_address())
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Pass --engine" in result.stderr


def test_a_router_waits_for_its_engine_and_finds_it_again(tmp_path, model_path):
    engine_address = free_address()
    env = {"grpc_proxy": "http://127.0.0.1:1", "WARMLANE_ENGINE_KEY": "a key for this test alone"}

    def start_engine():
        flags = ["--model", model_path, "--max-batch-total-tokens", 1024]
        return Service(tmp_path / "engine", "engine", *flags, address=engine_address, env=env)

    flags = ["--model", model_path, "--engine", engine_address]
    with Service(tmp_path / "router", "router", *flags, env=env) as router:
        router.wait_for(lambda: health(router.address, "liveness") == "SERVING")
        with Client(router.address) as client:
            for _ in range(2):
                assert health(router.address) == "NOT_SERVING"
                with pytest.raises(WarmlaneError, match="UNAVAILABLE: no engine"):
                    client.generate(**CAPITAL)
                with start_engine() as engine:
                    router.wait_until_serving()
                    stream = client.stream(**count_to(30))
                    first = next(stream)
                    engine.process.terminate()
                    assert text_of([first, *stream]) == counted(30)
                    assert engine.process.wait(60) == 0


def test_a_stack_whose_state_folder_disappears_stops_and_says_so(tmp_path, model_table):
    with Stack(tmp_path, config=f"[models.default]\n{model_table}") as stack:
        shutil.rmtree(stack.state_dir)
        assert stack.process.wait(60) == 1
    assert "disappeared" in stack.stderr.splitlines()[-1] and "Traceback" not in stack.stderr
