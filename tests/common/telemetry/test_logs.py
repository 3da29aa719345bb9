import json
import subprocess
import sys

PROGRAM = """
import os, structlog
from warmlane_common.telemetry.logs import configure_logs
configure_logs("router")
os.close(2)
structlog.get_logger().info("request finished")
print("served", flush=True)
"""


def test_a_log_that_cannot_be_written_fails_nothing():
    assert (
        subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True).stdout == b"served\n"
    )


def test_a_traceback_has_types_and_frames_but_no_message():
    program = """
import sys, structlog
from warmlane_common.telemetry.logs import configure_logs
configure_logs("router")
try:
    try:
        int(sys.argv[1])
    except ValueError as error:
        raise ExceptionGroup(sys.argv[1], [KeyError(sys.argv[1])]) from error
except Exception:
    structlog.get_logger().exception("request failed")
"""
    command = [sys.executable, "-c", program, "a private prompt"]
    logged = subprocess.run(command, capture_output=True, text=True).stderr
    assert "ValueError" in logged and "KeyError" in logged and "line 7" in logged
    assert "private" not in logged


def test_lines_that_nobody_reads_are_dropped_and_counted():
    program = """
import sys, structlog
from warmlane_common.telemetry.logs import configure_logs
configure_logs("router")
for _ in range(12_000):
    structlog.get_logger().info("request finished")
print("served", flush=True)
sys.stdin.read()
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        assert child.stdout.readline() == b"served\n"
        written = 0
        while (line := json.loads(child.stderr.readline()))["event"] != "logs dropped":
            written += 1
    assert 0 < line["lines"] == 12_000 - written


def test_the_last_line_gets_out_before_an_abrupt_exit():
    program = """
import structlog
from warmlane_common.lifecycle import exit_now
from warmlane_common.telemetry.logs import configure_logs
configure_logs("engine")
structlog.get_logger().error("step hung")
exit_now(1)
"""
    assert (
        b"step hung" in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr
    )
