"""Starts ferl's own processes so that no file in the working folder hides a module.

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


if _is_main_module() and sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))
