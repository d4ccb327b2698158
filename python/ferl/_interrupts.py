"""Ctrl-C, SIGTERM and SIGHUP while Rust holds the main thread.

Python's handlers wait for the main thread, but the interpreter writes each signal to its wake-up
pipe at once. A thread reads that pipe and acts.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ._errors import problem

if TYPE_CHECKING:
    from ._native import Session

INTERRUPTED = 130

# Launchers such as `timeout` and `uv run` pass on a signal that we also got from the terminal.
_ECHO_S = 0.2
_END_OF_WATCH = 0

_restorers: list[Callable[[], None]] = []


def stop_signals() -> list[signal.Signals]:
    """The signals that stop a run. Under `nohup`, which has SIGHUP ignored, it stays so."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_ignored else [signal.SIGHUP])]


class Interrupts:
    """The first signal asks the work to stop. In ferl's own process, a second ends it."""

    def __init__(self, owns_process: bool) -> None:
        self._owns_process = owns_process
        self._signals = stop_signals()
        self._can_abandon = False
        self.received: int | None = None
        self.has_abandoned = False

    @contextlib.contextmanager
    def watching(self, session: Session) -> Iterator[None]:
        """Takes over the signals, which only the main thread can do, and gives them back."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        watcher = threading.Thread(target=self._watch, args=(reader, session), daemon=True)
        watcher.start()
        wakeup = signal.set_wakeup_fd(writer)
        handlers = {number: signal.signal(number, self._handle) for number in self._signals}

        def restore() -> None:
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(wakeup)

        _restorers.append(restore)
        try:
            yield
        finally:
            _restorers.pop()()
            os.write(writer, bytes([_END_OF_WATCH]))
            watcher.join()
            os.close(reader)
            os.close(writer)

    @contextlib.contextmanager
    def abandoning(self, subject: str) -> Iterator[None]:
        """For long work in Python that has nothing to save, which a signal ends on the spot."""
        try:
            self._can_abandon = True
            if self.received:
                raise KeyboardInterrupt
            yield
        except KeyboardInterrupt:
            self.has_abandoned = True
            raise problem(subject, "interrupted", "run it again to go on") from None
        finally:
            self._can_abandon = False

    def _handle(self, *_: Any) -> None:
        if self._can_abandon and not self._owns_process:
            raise KeyboardInterrupt

    def _watch(self, reader: int, session: Session) -> None:
        first = 0.0
        while (number := os.read(reader, 1)[0]) != _END_OF_WATCH:
            if number not in self._signals:
                continue
            if self.received is None:
                self.received, first = number, time.monotonic()
                if self._owns_process and (self._can_abandon or not session.is_watching()):
                    _exit(session)
                again = " Press Ctrl-C again to quit at once." if self._owns_process else ""
                _try_briefly(session.interrupt, f"Stopping at the next safe point.{again}")
            elif number == signal.SIGHUP:
                continue  # A closing terminal and its shell each send one, and nobody is waiting.
            elif self._owns_process and time.monotonic() - first > _ECHO_S:
                _exit(session)


def _exit(session: Session) -> None:
    _try_briefly(session.close)
    os._exit(INTERRUPTED)


def _try_briefly(show: Callable[..., None], *arguments: str) -> None:
    """Output can block for ever, as behind a pager, and must not hold up the next signal."""
    thread = threading.Thread(target=show, args=arguments, daemon=True)
    thread.start()
    thread.join(0.5)


def _restore_in_child() -> None:
    """A plug-in's `multiprocessing` ends its children with SIGTERM, which is not meant for us."""
    while _restorers:
        _restorers.pop()()


os.register_at_fork(after_in_child=_restore_in_child)
