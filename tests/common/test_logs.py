import subprocess
import sys

PROGRAM = """
import os, structlog
from warmlane_common.logs import configure_logs
configure_logs("router")
os.close(2)
structlog.get_logger().info("request finished")
print("served", flush=True)
"""


def test_a_log_that_cannot_be_written_fails_nothing():
    assert (
        subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True).stdout == b"served\n"
    )
