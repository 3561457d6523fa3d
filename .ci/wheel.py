"""Hatch's build hook. It puts the flat scripts inside the package, so that an installation adds no
top-level module with a name as common as `train`. Only their imports of one another change."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SCRIPTS = ("muon", "train", "fourier", "branch")


class ScriptsInPackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.temporary_directory = Path(tempfile.mkdtemp())
        if version == "editable":  # an editable installation runs the checkout's own scripts
            return
        names = "|".join(SCRIPTS)
        for name in SCRIPTS:
            code = Path(self.root, f"{name}.py").read_text()
            code = re.sub(rf"^import ({names})$", r"from grok_collapse import \1", code, flags=re.M)
            code = re.sub(rf"^from ({names}) ", r"from grok_collapse.\1 ", code, flags=re.M)
            path = self.temporary_directory / f"{name}.py"
            path.write_text(code)
            build_data["force_include"][str(path)] = f"grok_collapse/{name}.py"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.temporary_directory)
