"""Starts ferl's own processes so that no file in the working folder hides a standard module.

`python -m` looks in the working folder first, where a user's `secrets.py` or `types.py` would take
the place of the standard one. This module is imported before all others of the package, and itself
imports only what Python has already loaded.
"""

import os
import sys

# `crates/base/src/python.rs` has the same line.
_RUN_MODULE = (
    "import sys; sys.path.sort(key=lambda entry: not entry); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(name: str) -> list[str]:
    """As `python -m NAME`, but the working folder is searched last."""
    return [sys.executable, "-c", _RUN_MODULE, name]


def is_command() -> bool:
    """Whether this process is `ferl` or `python -m ferl`. It holds while the package loads."""
    return os.path.basename("".join(sys.argv[:1])) == "ferl" or _is_main_module()


def _is_main_module() -> bool:
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("ferl", "-mferl")


def _is_plugin_host() -> bool:
    line = sys.orig_argv
    return line[1:3] == ["-c", _RUN_MODULE] and line[3].startswith("ferl._host")


def _search_after_standard_library(folder: str) -> None:
    """So that a plug-in's `utils.py` still wins over an installed package of that name."""

    def rank(entry: str) -> int:
        is_standard = entry == os.path.dirname(os.__file__) or entry.endswith("lib-dynload")
        return 0 if is_standard else 1 if entry == folder else 2

    sys.path.sort(key=rank)


if _is_plugin_host():
    _search_after_standard_library("")
elif _is_main_module() and sys.path[0] == os.getcwd():
    _search_after_standard_library(sys.path[0])
