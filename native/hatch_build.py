"""Puts the kernel library into warmlane's wheel, or leaves it out with a warning."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        native = runpy.run_path(str(Path(self.root, "native/compile.py")))
        library = Path(self.root, native["LIBRARY"])
        # Not overwritten, since a running engine may have it mapped.
        library.unlink(missing_ok=True)
        try:
            native["compile_library"](library)
        except native["CompileError"] as error:
            self.app.display_warning(f"warmlane will run on llama.cpp's stock kernels: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["artifacts"].append(native["LIBRARY"])
