"""`pull` in a process of its own, which can be killed and which reads HF_* afresh."""

import subprocess
import sys

import pytest

from warmlane_common.errors import UserError
from warmlane_engine.models.pull import pull

_PROGRAM = """
import resource, sys
from warmlane_common.errors import UserError
from warmlane_engine.models.pull import pull
if file_bytes := int(sys.argv[2]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
try:
    print(pull(sys.argv[1]))
except UserError as error:
    sys.exit(f"error: {error}")
"""


def start(source, max_file_bytes=0, stderr=subprocess.PIPE):
    """Past `max_file_bytes` a write fails, as it does on a full disk."""
    command = [sys.executable, "-c", _PROGRAM, str(source), str(max_file_bytes)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True)


def run(source, max_file_bytes=0):
    process = start(source, max_file_bytes)
    stdout, stderr = process.communicate(timeout=120)
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(source, process.returncode, stdout, stderr)


def refusal(source, function=pull):
    """The one line that `source` ends in."""
    with pytest.raises(UserError) as caught:
        function(str(source))
    assert "\n" not in str(caught.value)
    return str(caught.value)
