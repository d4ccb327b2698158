"""Reads the user's modules and plug-in files as they were when the run started.

The driver keeps the first version that any host offers it: `crates/plugins/src/launcher/files.rs`.
Installed packages are not kept, and nor are modules that are made while the run goes on, such as a
response that a grader writes to a file and imports.
"""

import ast
import contextlib
import importlib.util
import json
import linecache
import multiprocessing.spawn
import os
import posix
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from .builtin import ask_driver
from .results import encode

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_FERL = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Sources:
    def __init__(self, folder: str, generated: set[str]) -> None:
        self.folder = folder
        """The working directory, which may be another on each node."""
        self.generated = generated
        """The modules that this process has written."""
        self.is_loading = True
        self._started_s, keys = _ask({"ask": "paths"})
        self.known = {os.path.join(folder, key) for key in keys}
        self._scanned = set(self.known)

    def read(self, path: str, kind: str) -> bytes | None:
        """The kept version of an absolute path, if it has one or can get one now."""
        if path in self.generated or (kind == "code" and _is_installed(path)):
            return None
        offer = None
        with contextlib.suppress(OSError):
            # A copy may keep its original's mtime, but has a ctime of its own.
            status = os.stat(path)
            if self.is_loading or max(status.st_mtime, status.st_ctime) < self._started_s:
                with open(path, "rb") as file:
                    offer = {"kind": kind, "bytes": list(file.read())}
        key = path.removeprefix(os.path.join(self.folder, ""))
        try:
            kept = _ask({"ask": "pin", "path": key, "offer": offer})
        except Exception:  # A grader's sandbox has taken away sockets or the environment.
            return None
        if kept is None:
            return None
        self.known.add(path)
        return bytes(kept)

    def keep_imports(self, path: str) -> None:
        """Keeps the modules that a file names, since a function may import them much later."""
        waiting = [path]
        while waiting:
            if (file := waiting.pop()) not in self._scanned:
                self._scanned.add(file)
                if source := self.read(file, "code"):
                    waiting += filter(os.path.isfile, _imported_files(file, source))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Finds a kept module whose file is gone."""
        folders = [entry for entry in (sys.path if path is None else path) if type(entry) is str]
        for place, folder in enumerate(folders):
            stem = _absolute(os.path.join(folder, name.rpartition(".")[2]))
            for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if file in self.known and not os.path.exists(file):
                    earlier = PathFinder.find_spec(name, folders[:place])
                    is_hidden = earlier is not None and earlier.origin is not None
                    return None if is_hidden else importlib.util.spec_from_file_location(name, file)
        return None

    def note_writes(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook."""
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = arguments[0]
        elif event == "os.rename":
            path = arguments[1]
        else:
            return
        if isinstance(path, int) or not (name := os.fsdecode(path)).endswith(".py"):
            return
        # Any other is too new to be kept.
        if (name := _absolute(name)) in self.known or self.is_loading:
            self.generated.add(name)
            linecache.cache.pop(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling it has a new Python process read the same versions."""
        return _join, (self.folder, self.generated)


_sources: _Sources | None = None


def use_kept_versions(folder: str, generated: set[str]) -> None:
    global _sources
    sources = _sources = _Sources(folder, generated)
    get_code, execute = SourceFileLoader.get_code, SourceFileLoader.exec_module
    prepare = multiprocessing.spawn.get_preparation_data

    # On the class, to cover `spec_from_file_location` and editable installs too.
    def get_kept_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = _absolute(loader.path)
        if (source := sources.read(path, "code")) is None:
            return get_code(loader, name)
        # The usual way has the cache of bytecode, which matters for a large editable package.
        is_unchanged = os.path.isfile(path) and loader.get_data(path) == source
        code = (
            get_code(loader, name) if is_unchanged else loader.source_to_code(source, loader.path)
        )
        # For tracebacks and `inspect`. An entry with no time is never read again from the disk.
        lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
        linecache.cache[loader.path] = (len(source), None, lines, loader.path)
        return code

    def execute_and_keep_imports(loader: SourceFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        # Only now, since the module may have added to `sys.path`.
        if sources.known and (path := _absolute(loader.path)) in sources.known:
            sources.keep_imports(path)

    SourceFileLoader.get_code = get_kept_code  # type: ignore[method-assign, assignment]
    SourceFileLoader.exec_module = execute_and_keep_imports  # type: ignore[method-assign, assignment]
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"ferl": sources}
    sys.meta_path.insert(sys.meta_path.index(PathFinder), sources)
    sys.addaudithook(sources.note_writes)


def finish_loading() -> None:
    """From here on, a module that is newer than the run is taken to be generated."""
    if _sources:
        _sources.is_loading = False


def is_file(path: str) -> bool:
    return os.path.isfile(path) or bool(_sources and _absolute(path) in _sources.known)


def read_config(path: str) -> bytes:
    if _sources and (kept := _sources.read(_absolute(path), "config")) is not None:
        return kept
    with open(path, "rb") as file:
        return file.read()


def _join(folder: str, generated: set[str]) -> None:
    if _sources is None:
        use_kept_versions(folder, generated)
        finish_loading()


def _absolute(path: str) -> str:
    """Works in a sandbox that has removed `os.getcwd`, and in a folder that has been deleted."""
    with contextlib.suppress(OSError):
        path = path if os.path.isabs(path) else os.path.join(posix.getcwd(), path)
    return os.path.normpath(path)


def _ask(query: dict[str, Any]) -> Any:
    return json.loads(ask_driver("sources", encode(query)))


def _is_installed(path: str) -> bool:
    is_package = "/site-packages/" in path or "/dist-packages/" in path
    return is_package or path.startswith((_FERL, _STANDARD_LIBRARY))


def _imported_files(path: str, source: bytes) -> Iterator[str]:
    """Where the modules that a file imports would be, if they are the user's."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Its import will say so.
        return
    search_path = [os.path.join(_absolute(entry), "") for entry in sys.path]
    search_path = [folder for folder in search_path if not _is_installed(folder)]
    for level, name in _imports(nodes):
        parts = [part for part in name.split(".") if part]
        if level:
            folders = [os.path.normpath(os.path.join(path, *[os.pardir] * level))]
        else:
            folders = search_path if parts and parts[0] not in sys.stdlib_module_names else []
        for folder in folders:
            for depth in range(1, len(parts) + 1):
                stem = os.path.join(folder, *parts[:depth])
                yield from (os.path.join(stem, "__init__.py"), f"{stem}.py")


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[int, str]]:
    """The number of leading dots, and a name whose last part may be a module or not."""
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module, names, level):
                yield from ((level, f"{module or ''}.{alias.name}") for alias in names)
            case ast.Call(
                ast.Name("__import__" | "import_module") | ast.Attribute(_, "import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield len(name) - len(name.lstrip(".")), name
