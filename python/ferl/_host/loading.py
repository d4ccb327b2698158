"""Imports users' files, and explains in a line why one does not import."""

import difflib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import sources
from .isolation import forks
from .results import user_frames

# Holds our stand-in for the `verl` package. To provide another of its modules, add the file.
_COMPAT_FOLDER = os.path.join(os.path.dirname(__file__), "compat")


class RefusalError(Exception):
    """A plug-in that cannot be used: where to look, why, and what to do."""

    def __init__(self, subject: str, cause: str, remedy: str) -> None:
        super().__init__(f"{subject}: {cause}")
        self.problem = {"subject": subject, "cause": cause, "remedy": remedy}

    def reply(self) -> dict[str, Any]:
        return {"refused": [self.problem]}


def provide_verl() -> None:
    """Makes the `verl.*` names that plug-ins use importable, unless verl is installed.

    An entry in `sys.path`, unlike a finder, also reaches the children of `multiprocessing`.
    """
    search_path = sys.path[:]
    # A checkout of verl in the working directory is no installation: it lacks its dependencies.
    sys.path[:] = [entry for entry in search_path if os.path.abspath(entry) != os.getcwd()]
    try:
        spec = importlib.util.find_spec("verl")
    finally:
        sys.path[:] = search_path
    if spec is None or spec.origin is None:
        sys.path.insert(0, _COMPAT_FOLDER)


def provide_removed_verl(package: str) -> None:
    """Adds to a package of an installed verl the modules that it no longer has."""
    folders = importlib.import_module(package).__path__
    if (ours := os.path.join(_COMPAT_FOLDER, *package.split("."))) not in folders:
        folders.append(ours)


def load_function(path: str, name: str) -> Callable[..., Any]:
    module = load_module(path)
    function: object = getattr(module, name, None)
    if callable(function):
        return function
    if hasattr(module, name):
        cause = f"`{name}` is of type {type(function).__name__}, not a function"
    else:
        cause = f"there is no function `{name}`"
    defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
    nearest = difflib.get_close_matches(name, defined, n=5, cutoff=0)
    remedy = f"define `{name}`"
    if nearest:
        remedy += f", or set reward.custom_reward_function.name to one of: {', '.join(nearest)}"
    raise RefusalError(path, cause, remedy)


def load_module(path: str) -> ModuleType:
    """Imports `FILE`, `file://FILE` or `pkg://MODULE`, as verl does."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    is_package = path.startswith("pkg://")
    location = path.removeprefix("pkg://").removeprefix("file://")
    if not is_package and not sources.is_file(location):
        raise RefusalError(
            location,
            "this is a folder" if os.path.isdir(location) else "there is no such file",
            "name a Python file; a relative path starts at the working directory",
        )
    try:
        with forks.ending_children():
            if is_package:
                return importlib.import_module(location.replace("/", "."))
            return _import_file(os.path.abspath(location))
    except BaseException as error:
        raise explain(location, "cannot import", error) from None


def _import_file(path: str) -> ModuleType:
    # Last, so that a neighbour such as `math_verify.py` hides no installed package.
    sys.path.append(os.path.dirname(path))
    # Under its own name where that is free, since pickle finds functions by their module's name.
    name = os.path.splitext(os.path.basename(path))[0].replace(".", "_")
    found = None if name in sys.modules else importlib.util.find_spec(name)
    if found is None or found.origin != path:
        name = f"ferl_plugin_{name}"
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # As `import` does, so that nobody finds half a module.
        raise
    return module


def explain(location: str, what: str, error: BaseException) -> RefusalError:
    """An exception in a user's code, placed at the line of theirs that it last passed through."""
    frames = user_frames(error)
    message = str(error).strip()
    if isinstance(error, SyntaxError) and error.filename:
        place, message = f"{error.filename}, line {error.lineno}", error.msg
    elif frames:
        # The last line in the user's own folder, rather than one deep inside a library.
        folder = os.path.dirname(frames[0].filename) + os.sep
        own = [f for f in frames if f.filename.startswith(folder) and "-packages" not in f.filename]
        frame = (own or frames)[-1]
        place = f"{frame.filename}, line {frame.lineno}"
    else:
        place = location
    return RefusalError(place, f"{what}: {type(error).__name__}: {message}", _remedy(error))


def _remedy(error: BaseException) -> str:
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if package == "verl" and _COMPAT_FOLDER in sys.path:
        return (
            "ferl provides only a part of verl (see docs/rewards.md and docs/agents.md); "
            "copy what you need into your file, or install verl"
        )
    if package and isinstance(error, ModuleNotFoundError):
        if package == "math_verify":
            return "install Math-Verify: pip install 'ferl[math]' (or: pip install math-verify)"
        return f"correct the name, or install the package that provides it for {sys.executable}"
    return "fix that line; it runs when the plug-in is loaded"
