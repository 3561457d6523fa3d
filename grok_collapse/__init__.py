"""Support code for the scripts: flags, storage and figures.

The scripts can also be imported from here: `from grok_collapse import train, branch, compare`.
"""

import importlib
import importlib.machinery
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from . import cli

SCRIPTS = ("muon", "train", "fourier", "branch")
FUNCTION_MODULES = {"compare": "comparison", "draw_circuit": "circuit"}

# A notebook passes its backend's name to subprocesses, and Matplotlib fails to import if that
# backend is not installed. Our figures need no backend.
if "matplotlib" not in sys.modules and (backend := os.environ.pop("MPLBACKEND", "")):
    import matplotlib

    os.environ["MPLBACKEND"] = backend
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = backend


def command_line(script: ModuleType) -> None:
    """Run `train`, `fourier` or `branch` on the calling program's flags, with the registry entries
    that it has added. A sweep's workers run that program again, so they have the entries too."""
    cli.run_main(script.main)


def import_from_checkout(name: str) -> ModuleType:
    """Import a script from the repository's root, even if a user's module has the same name."""
    root = Path(__file__).resolve().parent.parent

    def is_shadowed(script: str) -> bool:
        spec = importlib.machinery.PathFinder.find_spec(script)
        path = getattr(sys.modules.get(script), "__file__", spec.origin if spec else None)
        return path is not None and Path(path).resolve().parent != root

    shadowed = list(filter(is_shadowed, SCRIPTS))
    user_modules = {script: sys.modules.pop(script) for script in shadowed if script in sys.modules}
    sys.modules.update({script: globals()[script] for script in shadowed if script in globals()})
    sys.path.insert(0, str(root))
    try:
        return importlib.import_module(name)
    finally:  # `import train` gives the user's module again
        sys.path.pop(0)
        globals().update({s: sys.modules.pop(s) for s in shadowed if s in sys.modules})
        sys.modules.update(user_modules)


def __getattr__(name: str) -> Any:
    if name in FUNCTION_MODULES:
        return getattr(importlib.import_module(f".{FUNCTION_MODULES[name]}", __name__), name)
    if name not in SCRIPTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if Path(__file__).with_name(f"{name}.py").exists():  # the wheel has the scripts in the package
        return importlib.import_module(f".{name}", __name__)
    return import_from_checkout(name)
