"""A working folder in which a user has named a file after each of Python's own modules."""

import importlib.util
import sys
from collections.abc import Set
from pathlib import Path


def plant_shadows(folder: Path, but: Set[str] = frozenset()) -> None:
    for name in sys.stdlib_module_names - but:
        if name in sys.modules or importlib.util.find_spec(name):  # Some are for Windows only.
            (folder / f"{name}.py").write_text(f"raise SystemExit('the user has a {name}.py')")
