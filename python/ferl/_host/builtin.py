"""Reaches the built-in scorers and the parser of tool calls, which are written once, in Rust."""

import json
import os
import socket
from collections.abc import Callable
from typing import Any

from .._torch import load_native
from .results import UnscorableError, encode, plain

_ERRORS = {"no_scorer": NotImplementedError, "invalid": ValueError, "unscorable": UnscorableError}


def ask_driver(name: str, arguments: str) -> str:
    """One connection for each call, so that threads and child processes share nothing."""
    address = os.environ.get("FERL_BUILTINS_SOCKET")
    if address is None:  # No driver started this process, as in a test of a plug-in.
        load_native()
        from .. import _native

        return _native.call_builtin(name, arguments)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{address}")
        connection.sendall(f"{name}\n{arguments}\n".encode())
        with connection.makefile(encoding="utf-8") as reply:
            return reply.read()


_backend: Callable[[str, str], str] = ask_driver


def use_builtins(call_builtin: Callable[[str, str], str]) -> None:
    """Routes calls straight to Rust's `call_builtin`, for use inside the driver's process."""
    global _backend
    _backend = call_builtin


def call(name: str, *arguments: object) -> Any:
    """Calls `parse_tool_calls`, or the Rust function for `verl.utils.reward_score.NAME`."""
    ((kind, content),) = json.loads(_backend(name, encode(plain(arguments)))).items()
    if kind in _ERRORS:
        raise _ERRORS[kind](content)
    if kind == "compare":
        from .equivalence import equivalent  # Imports SymPy, which takes a second.

        is_right = any(equivalent(gold, content["answer"]) for gold in content["golds"])
        return content["right" if is_right else "wrong"]
    return content
