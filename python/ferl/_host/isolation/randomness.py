"""Makes the global generators of `random`, NumPy and torch those of the current episode.

A lock around each call would do the same, but slow calls could no longer overlap.
"""

import functools
import os
import random
import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from .scope import current

_SEEDERS = {"seed", "setstate", "set_state", "manual_seed", "set_rng_state"}
_TORCH_STATE = ("manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state")
_TORCH_DRAWS = (
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm"),
    *("bernoulli", "binomial", "multinomial", "normal", "poisson"),
    *("_standard_gamma", "_sample_dirichlet"),
)
_DROPOUTS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
_TENSOR_DRAWS = (
    *("bernoulli", "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_"),
    *("multinomial", "normal_", "random_", "uniform_"),
)


def separate_generators() -> None:
    """Call it before the user's code is imported, which may say `from random import choice`."""
    adapters = {"random": _adapt_random, "numpy.random": _adapt_numpy, "torch": _adapt_torch}
    for name in adapters.keys() & sys.modules.keys():
        adapters.pop(name)(sys.modules[name])
    execute = SourceFileLoader.exec_module

    def execute_and_adapt(loader: SourceFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        # A user's own `torch.py` is no package.
        if hasattr(module, "__path__") and (adapt := adapters.pop(loader.name, None)):
            adapt(module)

    SourceFileLoader.exec_module = execute_and_adapt  # type: ignore[method-assign, assignment]


def _own(library: str, function: str, make: Callable[[int | None], Any]) -> Any:
    """The episode's generator, or None where the process's serves."""
    if (scope := current.get()) is None:
        return None
    state = scope.episode
    if library not in state.generators and (state.seed is not None or function in _SEEDERS):
        state.generators.setdefault(library, make(state.seed))
    return state.generators.get(library)


def _stand_in(library: str, shared: Any, *modules: ModuleType) -> Any:
    """The modules' functions are methods of `shared`. Binds them to a generator that forwards."""
    kind = type(shared)

    def forward(name: str) -> Callable[..., Any]:
        def method(_: Any, /, *arguments: Any, **options: Any) -> Any:
            return getattr(_own(library, name, kind) or shared, name)(*arguments, **options)

        method.__name__ = name
        return method

    subclass = type(kind.__name__, (kind,), {})
    stand_in = subclass()
    for name in dir(kind):
        if name == "__reduce__" or (name[0] != "_" and callable(getattr(kind, name))):
            setattr(subclass, name, forward(name))
    for module in modules:
        for name, value in list(vars(module).items()):
            if value is shared:
                setattr(module, name, stand_in)
            elif getattr(value, "__self__", None) is shared:
                setattr(module, name, getattr(stand_in, value.__name__))
    return stand_in


def _adapt_random(module: Any) -> None:
    stand_in = _stand_in("random", module._inst, module)
    # As Python does for the process's generator.
    os.register_at_fork(after_in_child=stand_in.seed)


def _adapt_numpy(module: Any) -> None:
    _stand_in("numpy", module.mtrand._rand, module, module.mtrand)


class _TorchGenerator:
    """torch's generator lives in C++, so an episode's state is swapped into it for each call."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._lock = threading.RLock()
        self._holder = None
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def wrap(self, owner: Any, name: str) -> Any:
        function, shared = getattr(owner, name), self._torch.default_generator

        @functools.wraps(function)
        def with_own_state(*arguments: Any, **options: Any) -> Any:
            own = _own("torch", name, self._make)
            with self._lock:
                if own is None or own is self._holder:
                    return function(*arguments, **options)
                outer = shared.get_state()
                try:
                    self._holder = own
                    shared.set_state(own.get_state())
                    return function(*arguments, **options)
                finally:
                    self._holder = None
                    own.set_state(shared.get_state())
                    shared.set_state(outer)

        # pickle finds a function by these.
        is_method = isinstance(owner, type)
        with_own_state.__module__ = "torch" if is_method else owner.__name__
        with_own_state.__qualname__ = f"Tensor.{name}" if is_method else name
        setattr(owner, name, with_own_state)
        return with_own_state

    def _make(self, seed: int | None) -> Any:
        seed = random.SystemRandom().getrandbits(63) if seed is None else seed
        return self._torch.Generator().manual_seed(seed)


def _adapt_torch(torch: Any) -> None:
    from torch.jit._builtins import _register_builtin
    from torch.utils._device import _device_constructors

    # `with torch.device(...)` and TorchScript know torch's functions by their identity.
    _device_constructors()
    generator = _TorchGenerator(torch)
    for name in _TORCH_DRAWS:
        _register_builtin(generator.wrap(torch, name), f"aten::{name}")
    for name in (*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS)):
        # `torch.nn.functional` calls them through this module.
        _register_builtin(generator.wrap(torch._VF, name), f"aten::{name}")
    for name in _TENSOR_DRAWS:
        generator.wrap(torch.Tensor, name)
    for name in _TORCH_STATE:
        setattr(torch, name, generator.wrap(torch.random, name))
