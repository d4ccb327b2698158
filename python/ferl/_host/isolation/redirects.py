"""Makes `contextlib.redirect_stdout` and `redirect_stderr` catch only their own call's output."""

import contextlib
import sys
from typing import Any

from .scope import redirections, setting


class _Router:
    """Stands for a standard stream."""

    def __init__(self, name: str) -> None:
        self._targets = redirections[name]
        self._default = getattr(sys, name)

    def __getattr__(self, name: str) -> Any:
        *outer, target = self._default, *self._targets.get()
        if target is None and name in ("write", "flush"):  # As `print` treats a stream of None.
            return lambda *_: None
        # A target that passes its text on to `sys.stdout` means the stream that it replaced.
        with setting(self._targets, tuple(outer[1:])):
            if not callable(found := getattr(target, name)):
                return found

        def call(*arguments: Any, **options: Any) -> Any:
            with setting(self._targets, tuple(outer[1:])):
                return found(*arguments, **options)

        return call


def separate_redirects() -> None:
    def enter(redirect: Any) -> Any:
        name = redirect._stream
        if not isinstance(getattr(sys, name), _Router):
            setattr(sys, name, _Router(name))
        outer = redirections[name].get()
        redirect._old_targets.append((getattr(sys, name), outer))
        redirections[name].set((*outer, redirect._new_target))
        return redirect._new_target

    def leave(redirect: Any, *_: object) -> None:
        router, outer = redirect._old_targets.pop()
        setattr(sys, redirect._stream, router)  # The block may have assigned another.
        redirections[redirect._stream].set(outer)

    for kind in (contextlib.redirect_stdout, contextlib.redirect_stderr):
        kind.__enter__ = enter  # type: ignore[method-assign, assignment]
        kind.__exit__ = leave  # type: ignore[method-assign, assignment]
