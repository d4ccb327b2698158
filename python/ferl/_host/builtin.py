"""Reaches the built-in scorers, which are written once, in Rust."""

import json
import os
import socket
from collections.abc import Callable
from typing import Any

from .results import UnscorableError, encode, plain

_ERRORS = {"no_scorer": NotImplementedError, "invalid": ValueError, "unscorable": UnscorableError}


def ask_driver(name: str, arguments: str) -> str:
    """One connection for each call, so that threads and child processes share nothing."""
    address = os.environ.get("FERL_BUILTINS_SOCKET")
    if address is None:
        raise RuntimeError("ferl's built-in scorers can be called only from a reward function")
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
    """Calls the Rust function that stands for `verl.utils.reward_score.NAME`."""
    ((kind, content),) = json.loads(_backend(name, encode(plain(arguments)))).items()
    if kind in _ERRORS:
        raise _ERRORS[kind](content)
    if kind == "compare":
        from .equivalence import equivalent  # Imports SymPy, which takes a second.

        is_right = any(equivalent(gold, content["answer"]) for gold in content["golds"])
        return content["right" if is_right else "wrong"]
    return content
