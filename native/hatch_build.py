"""Puts the kernel library into warmlane's wheel, or leaves it out with a warning."""

import runpy
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        native = runpy.run_path(str(Path(self.root, "native/compile.py")))
        library = Path(self._folder.name, Path(native["LIBRARY"]).name)
        try:
            native["compile_library"](library)
        except native["CompileError"] as error:
            self.app.display_warning(f"warmlane will run on llama.cpp's stock kernels: {error}")
            return
        if version == "editable":
            # Unlink the old file first, since a running engine may have it mapped.
            (target := Path(self.root, native["LIBRARY"])).unlink(missing_ok=True)
            shutil.copy(library, target)
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        in_wheel = native["LIBRARY"].removeprefix("services/engine/")
        build_data["force_include"][str(library)] = in_wheel

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
