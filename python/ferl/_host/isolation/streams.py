"""Makes a standard stream that a call assigns, or redirects with `contextlib`, that call's alone.

Tools that run a model's code catch its output in this way, and would catch each other's.
"""

import importlib
import io
import sys
from types import ModuleType
from typing import Any

from .scope import current


class _Stream:
    """The attribute `sys.NAME`. It is also put in the module's dict, where `print` looks."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shared = getattr(sys, name)
        self._wrappers: list[Any] = []

    def __get__(self, *_: object) -> Any:
        scope = current.get()
        return scope.streams.get(self._name, self._shared) if scope else self._shared

    def __set__(self, _: object, stream: Any) -> None:
        if stream is self:  # Whoever saved it from the dict is putting it back.
            stream = self._shared
        if (scope := current.get()) is None:
            self._shared = stream
            return
        scope.streams[self._name] = stream
        # Collecting such a wrapper would close the process's stream.
        is_wrapper = isinstance(stream, io.TextIOWrapper) and stream is not self._shared
        if is_wrapper and stream.buffer is getattr(self._shared, "buffer", None):
            self._wrappers.append(stream)

    def __getattr__(self, name: str) -> Any:
        if (stream := self.__get__()) is None and name in ("write", "flush"):
            return lambda *_: None  # As `print` treats a stream of None.
        return getattr(stream, name)


class _LikeModuleType(type):
    """Some code, the importer's included, writes `type(sys)` for the type of all modules."""

    def __call__(cls, *arguments: Any) -> Any:
        return ModuleType(*arguments) if cls is _Sys else super().__call__(*arguments)

    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, ModuleType) if cls is _Sys else super().__instancecheck__(thing)


class _Sys(ModuleType, metaclass=_LikeModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle knows a module by its exact type."""
        return importlib.import_module, (self.__name__,)


def separate_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        stream = vars(sys)[name] = _Stream(name)
        setattr(_Sys, name, stream)
    sys.modules["sys"].__class__ = _Sys
