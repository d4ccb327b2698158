"""What belongs to one call of a plug-in, and to its episode."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

_numbers = itertools.count()


@dataclass
class EpisodeState:
    """An episode's own version of what is global in plain Python."""

    seed: int | None = None
    """With no seed, the episode uses the process's generators until its code seeds them."""
    generators: dict[str, Any] = field(default_factory=dict)
    """The random generators, by library. Each is made at its first use."""
    folder: str | None = None
    """Its working directory, if it has changed that."""


@dataclass(eq=False)
class Scope:
    episode: EpisodeState = field(default_factory=EpisodeState)
    tag: int = field(default_factory=lambda: os.getpid() << 40 | next(_numbers))
    """Marks the processes that the call starts. No other call on this machine has it."""
    has_spawned: bool = False
    streams: dict[str, Any] = field(default_factory=dict)
    """The standard streams that it has replaced."""


current: ContextVar[Scope | None] = ContextVar("scope", default=None)


@contextlib.contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        current.reset(token)
