"""Tells one reward function from another across processes, so that a resume notices a change."""

from __future__ import annotations

import dis
import functools
import inspect
import zlib
from collections.abc import Callable, Iterable
from typing import Any


def checksum(function: Callable[..., Any]) -> int:
    """Covers its name, its source, and the numbers that are bound into it, as by a sweep's loop.

    Bound text is left out, since it may be a secret or a scratch folder.
    """
    return zlib.crc32(repr(_describe(function)).encode())


def _describe(function: Callable[..., Any]) -> list[Any]:
    if isinstance(function, functools.partial):
        bound = [*enumerate(function.args), *function.keywords.items()]
        return [*_describe(function.func), _numbers(bound)]
    if not inspect.isfunction(function):
        return [getattr(function, "__qualname__", type(function).__qualname__)]
    try:
        source: Any = inspect.getsource(function)
    except OSError:  # Typed at a prompt, or made by `exec`.
        source = function.__code__.co_names, _numbers(enumerate(function.__code__.co_consts))
    code = list(dis.get_instructions(function))
    # What the function assigns to, such as a count of its calls, is its state and not a setting.
    assigned = {step.argval for step in code if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    try:
        outer = inspect.getclosurevars(function)
        read = [*outer.nonlocals.items(), *sorted(outer.globals.items())]
    except ValueError:  # A variable that it closes over has no value yet.
        read = []
    defaults = [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    fixed = [(name, value) for name, value in read if name not in assigned]
    return [function.__qualname__, source, _numbers([*fixed, *defaults])]


def _numbers(values: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(name, value) for name, value in values if isinstance(value, int | float)]
