"""Tells one reward function from another across processes, so that a resume notices a change."""

from __future__ import annotations

import dis
import functools
import inspect
import zlib
from collections.abc import Callable, Iterable
from typing import Any

# Longer text may be a key or a scratch folder, and those change from one start to the next.
_LONGEST_TEXT = 15


def checksum(function: Callable[..., Any]) -> int:
    """Covers the function's name and source, and the plain values that a sweep binds to it."""
    return zlib.crc32(repr(_describe(function)).encode())


def _describe(function: Callable[..., Any], attributes: Iterable[tuple[str, Any]] = ()) -> Any:
    if isinstance(function, functools.partial):
        bound = [*enumerate(function.args), *function.keywords.items()]
        return _describe(function.func), _plain(bound)
    if inspect.ismethod(function):
        return _describe(function.__func__, getattr(function.__self__, "__dict__", {}).items())
    if not inspect.isfunction(function):
        call = getattr(function, "__call__", None)  # noqa: B004
        name = getattr(function, "__qualname__", type(function).__qualname__)
        return name, inspect.ismethod(call) and _describe(call)
    try:
        source: Any = inspect.getsource(function)
    except OSError:  # Typed at a prompt, or made by `exec`.
        source = function.__code__.co_names, _plain(enumerate(function.__code__.co_consts))
    # What the function assigns to, such as a count of its calls, is its state and not a setting.
    stores = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    assigned = {step.argval for step in dis.get_instructions(function) if step.opname in stores}
    try:
        outer = inspect.getclosurevars(function)
        read = [*outer.nonlocals.items(), *sorted(outer.globals.items())]
    except ValueError:  # A variable that it closes over has no value yet.
        read = []
    defaults = [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    fixed = [(name, value) for name, value in [*read, *attributes] if name not in assigned]
    return function.__qualname__, source, _plain([*fixed, *defaults])


def _plain(values: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [
        (name, value)
        for name, value in values
        if isinstance(value, int | float) or (type(value) is str and len(value) <= _LONGEST_TEXT)
    ]
