"""Loads torch and then the native module, which binds to the libraries that torch has loaded.

libtorch has no stable ABI. With any other version the linker would name a missing symbol, so the
version is checked first.
"""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from ._errors import Problem, describe, problem

SERIES = "2.11"
INSTALL = f"run {sys.executable} -m pip install 'torch=={SERIES}.*'"


def installed_version() -> str | None:
    """The version of torch that an import would give, if it is known without importing it."""
    if "torch" in sys.modules:
        return getattr(sys.modules["torch"], "__version__", None)
    spec = importlib.util.find_spec("torch")
    if spec is not None and spec.submodule_search_locations and spec.origin:
        with contextlib.suppress(OSError, ValueError):
            text = Path(spec.origin).with_name("version.py").read_text()
            if found := re.search(r"^__version__\b.*?= *['\"](.+?)['\"]", text, re.MULTILINE):
                return found[1]
    return None


def wrong_version() -> Problem | None:
    version = installed_version()
    if version is None or version.startswith(f"{SERIES}."):
        return None
    return Problem("torch", f"ferl needs torch {SERIES}, but {version} is installed", INSTALL)


def load_torch() -> None:
    if "OMP_WAIT_POLICY" not in os.environ:
        # OpenMP reads this as torch loads. By default a waiting thread spins for milliseconds, on
        # a core that the thread it waits for may need, once a reward process has taken the other.
        # Too short a spin sleeps between kernels, and a busy host is slow to wake a virtual core.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        if not wrong_version():
            importlib.import_module("torch")
    except Exception as error:  # A damaged torch fails in many ways.
        cause = f"ferl needs torch {SERIES}, which does not import ({describe(error)})"
        raise problem("torch", cause, INSTALL) from None
    if wrong := wrong_version():
        raise problem(*wrong)


def load_native() -> None:
    """Afterwards `ferl._native` can be imported."""
    load_torch()
    try:
        importlib.import_module("ferl._native")
    except ModuleNotFoundError:
        cause = f"{Path(__file__).parent} lacks the compiled part of ferl"
        raise problem("ferl", cause, "run `make setup` or `pip install .` in its clone") from None
    except ImportError as error:
        raise problem(
            "torch",
            f"ferl was built for another build of torch than this {installed_version()} ({error})",
            "build ferl beside this torch: run `pip install --force-reinstall --no-deps .` in its "
            "clone",
        ) from None
