"""`pytest --fast` runs only the tests that need no process, compiler or downloaded model.

No test is marked. One that asks for a model's fixture is left out, and one that starts a process is
skipped at that moment. One that fetches a model by itself fails, since the caches are empty.
"""

import sys
import tempfile

import pytest

_SLOW_FOLDERS = "e2e", "native"
_MODEL_FIXTURES = {"model_path", "checkpoint"}
_PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}


class FastOnly:
    def __init__(self, config):
        self._slow_folders = [config.rootpath / "tests" / name for name in _SLOW_FOLDERS]
        self._collected = False
        sys.addaudithook(self._skip_on_process)
        empty, patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_CACHE", empty.name)
        patch.setenv("WARMLANE_CACHE", empty.name)
        config.add_cleanup(empty.cleanup)

    def pytest_ignore_collect(self, collection_path):
        return collection_path in self._slow_folders or None

    def pytest_collection_modifyitems(self, config, items):
        slow = {item for item in items if _MODEL_FIXTURES & set(item.fixturenames)}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]

    def pytest_collection_finish(self):
        self._collected = True  # Until now, a library that is being imported may start a process.

    def _skip_on_process(self, event, _arguments):
        if event in _PROCESS_EVENTS and self._collected:
            pytest.skip("it starts a process")
