"""Finds the environment that a row names."""

import dataclasses
import functools
import inspect
import os
import sys
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from .._host.agents.files import import_named
from .._host.loading import RefusalError
from .games import frozen_lake, sokoban

_IMPORTS_FOLDER = os.path.join(os.path.dirname(__file__), "imports")

CLASSIC: dict[str, dict[str, Any]] = {
    "frozenlake": {"env_cls": frozen_lake.FrozenLake, "config_cls": frozen_lake.ClassicConfig},
    "sokoban": {"env_cls": sokoban.Sokoban, "config_cls": sokoban.ClassicConfig},
}
"""Classic's `vagen.env.REGISTERED_ENV`."""

LITE: dict[str, Any] = {
    "FrozenLake": lambda env_config: frozen_lake.FrozenLake(frozen_lake.Config(**env_config)),
    "Sokoban": lambda env_config: sokoban.Sokoban(sokoban.Config(**env_config)),
}
"""What `vagen.envs.registry` holds: classes that take an `env_config`."""

TARGETS: dict[str, str] = {}
"""The setting `env_registry`. It wins over the others, and each class is imported at its first use,
since VAGEN's own list names simulators that few machines have."""


class Maker(NamedTuple):
    make: Callable[[dict[str, Any]], Any]
    is_classic: bool
    is_async: bool


def provide_vagen(targets: dict[str, str]) -> None:
    """Makes `vagen.*` importable. Modules that ferl lacks come from a checkout or installation."""
    TARGETS.update(targets)
    sys.path.insert(0, _IMPORTS_FOLDER)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def names() -> list[str]:
    return sorted({*TARGETS, *LITE, *CLASSIC})


def find_class(name: str) -> Any:
    if name in TARGETS:
        return import_named(f"env_registry.{name}", TARGETS[name])
    if name not in names():
        remedy = f"use one of {', '.join(names())}, or add +env_registry.{name}=FILE.py:CLASS"
        raise RefusalError(f"`{name}`", "there is no such environment", remedy)
    return LITE[name] if name in LITE else CLASSIC[name]["env_cls"]


@functools.cache
def find(name: str) -> Maker:
    make = find_class(name)
    is_async = inspect.iscoroutinefunction(getattr(make, "reset", None))
    if is_async or not hasattr(make, "reset"):  # The latter is a function that makes one.
        return Maker(lambda config: make(env_config=config), is_classic=False, is_async=is_async)
    config_class = _config_class(name, make)
    return Maker(lambda config: make(config_class(**config)), is_classic=True, is_async=False)


def _config_class(name: str, cls: Any) -> Any:
    """Classic's registry pairs each environment with the dataclass of its config."""
    for entry in (CLASSIC.get(name), *CLASSIC.values()):
        if entry and entry["env_cls"] is cls:
            return entry["config_cls"]
    for annotation in typing.get_type_hints(cls.__init__).values():
        if dataclasses.is_dataclass(annotation):
            return annotation
    raise RefusalError(
        f"env_registry.{name}",
        f"{cls.__name__} has a `reset` that is not async, as in VAGEN Classic, but no config class",
        "annotate the argument of its __init__ with that dataclass, "
        "or add both to vagen.env.REGISTERED_ENV in its file",
    )
