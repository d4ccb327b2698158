"""Time limits that are fair on a shared event loop, and that reach code which never yields.

While one call blocks the loop, only its own clock runs. When its time is up, an exception is raised
inside it, so the process and the other episodes' state survive.
"""

import asyncio
import contextvars
import ctypes
import inspect
import signal
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from ..._errors import describe
from .. import results
from ..channel import Channel
from ..isolation import children, forks, scope, tasks
from . import secrets

_P = ParamSpec("_P")
_T = TypeVar("_T")

_TICK_S = 0.05
_TICKS_IN_A_HEARTBEAT = 10
# The time that overdue code has to give way, before its process is given up.
_GRACE_S = 2.0
# Threads start on demand. This many sleeping calls overlap.
_MAX_THREADS = 4096
_TIMEOUT = results.failure("timeout", "the call ran out of time")

_current_call: contextvars.ContextVar["Call | None"] = contextvars.ContextVar("call", default=None)


class Overdue(BaseException):
    """Raised in code that has run out of time. `except Exception` does not swallow it."""


class InvalidError(Exception):
    """A plug-in returned something that cannot be used."""


class ToolError(Exception):
    """An error that has its message, but no traceback of the user's."""


class LostError(ToolError):
    """A server was lost during the call, which may or may not have taken effect."""


class Call:
    """One request of the driver: a task, the threads and processes that it starts, and its time."""

    def __init__(self, number: int, limit_s: float, episode: scope.EpisodeState) -> None:
        self.number = number
        self.scope = scope.Scope(episode)
        self.was_stopped = False
        self.left_s = limit_s
        # While the model is being updated, the call pays only for time in which it blocks the loop.
        self.is_paused = False
        self.task: asyncio.Task[None] | None = None
        self.outcome: asyncio.Future[results.Outcome] = asyncio.get_running_loop().create_future()
        self.threads: set[int] = set()
        self._threads_lock = threading.Lock()

    async def run(self, work: Callable[[], Coroutine[Any, Any, results.Outcome]]) -> None:
        try:
            self._settle(await work())
        except Overdue:
            self._settle(_TIMEOUT)
        except InvalidError as error:
            self._settle(results.failure("invalid", _one_line(str(error))))
        except ToolError as error:
            kind = "crash" if isinstance(error, LostError) else "exception"
            self._settle(results.failure(kind, _one_line(str(error))))
        except results.UnscorableError as error:
            self._settle(results.raised(error))
        except BaseException as error:  # `sys.exit()` in a tool fails only its call.
            self._settle(results.failure("exception", _report(error)))
        finally:
            # Its threads, if it was cancelled, still have their time.
            if self.left_s <= 0 or (self.was_stopped and not self.threads):
                children.kill(self.scope)

    def cancel(self) -> None:
        """Stops the call's task. Its threads may finish, as long as they keep to the time limit."""
        self._stop(results.failure("exception", "cancelled"))

    def expire(self) -> None:
        self._stop(_TIMEOUT)

    def in_thread(self, work: Callable[[], _T]) -> _T:
        thread = threading.get_ident()
        try:
            self.threads.add(thread)
            return work()
        finally:
            with self._threads_lock:
                self.threads.discard(thread)
            if self.was_stopped:
                children.kill(self.scope)

    def interrupt_threads(self) -> None:
        """Raises `Overdue` in each of the call's threads, at its next line of Python."""
        with self._threads_lock:
            for thread in tuple(self.threads):
                arguments = ctypes.c_ulong(thread), ctypes.py_object(Overdue)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(*arguments)

    def _stop(self, outcome: results.Outcome) -> None:
        if self.task and not self.outcome.done():
            self.was_stopped = True
            self._settle(outcome)
            self.task.cancel()

    def _settle(self, outcome: results.Outcome) -> None:
        if failure := outcome.get("Err"):
            outcome = results.failure(failure["kind"], secrets.hide(failure["detail"]))
        if not self.outcome.done():
            # An overdue call may have come to an end only because its processes were killed.
            self.outcome.set_result(outcome if self.left_s > 0 else _TIMEOUT)


class Threads(ThreadPoolExecutor):
    """Threads whose work is on the clock of the call that submits it."""

    def submit(
        self, function: Callable[_P, _T], /, *arguments: _P.args, **options: _P.kwargs
    ) -> Future[_T]:
        if call := _current_call.get():
            return super().submit(call.in_thread, lambda: function(*arguments, **options))
        return super().submit(function, *arguments, **options)


async def invoke(work: Callable[[], Any], is_async: bool, threads: Threads | None = None) -> Any:
    """Runs a user's function or method so that it does not hold up the others."""
    loop = asyncio.get_running_loop()
    returned = work() if is_async else await loop.run_in_executor(threads, _guarded, work)
    return await tasks.guarded(returned) if inspect.isawaitable(returned) else returned


async def call_user(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    is_async = inspect.iscoroutinefunction(function)
    return await invoke(lambda: function(*arguments, **options), is_async)


def _guarded(work: Callable[[], Any]) -> Any:
    try:
        with forks.ending_children():
            return work()
    except StopIteration as error:  # A future cannot hold it, and would never finish.
        raise RuntimeError("the function raised StopIteration") from error


class Clock:
    """Watches the calls from a thread of its own, which runs even while the loop is blocked."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._running: set[Call] = set()
        self._owners: weakref.WeakKeyDictionary[Any, Call | None] = weakref.WeakKeyDictionary()
        self._has_turned = True
        self._loop.set_task_factory(self._make_task)
        self._loop.set_default_executor(Threads(_MAX_THREADS, "ferl-call"))
        signal.signal(signal.SIGRTMIN, self._interrupt)
        threading.Thread(target=self._watch, name="ferl-clock", daemon=True).start()

    def start(
        self,
        number: int,
        limit_s: float,
        episode: scope.EpisodeState,
        work: Callable[[], Coroutine[Any, Any, results.Outcome]],
    ) -> Call:
        call = Call(number, limit_s, episode)
        context = contextvars.copy_context()
        context.run(_current_call.set, call)
        context.run(scope.current.set, call.scope)
        call.task = context.run(self._loop.create_task, call.run(work))
        self._running.add(call)
        return call

    def _make_task(self, loop: Any, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        task = tasks.make_task(loop, coroutine, **options)
        self._owners[task] = _current_call.get()
        return task

    def _holder(self) -> Call | None:
        """The call whose task the loop is running."""
        task = asyncio.current_task(self._loop)
        return self._owners.get(task) if task else None

    def _interrupt(self, *_: object) -> None:
        if (holder := self._holder()) and holder.left_s <= 0:
            raise Overdue

    def _mark_turn(self) -> None:
        self._has_turned = True

    def _watch(self) -> None:
        ticks = 0
        while True:
            before = time.monotonic()
            time.sleep(_TICK_S)
            # A longer wait is no call's fault: the machine was busy, or another held the GIL.
            self._tick(min(time.monotonic() - before, 2 * _TICK_S))
            ticks += 1
            if self._running and ticks % _TICKS_IN_A_HEARTBEAT == 0:
                self._channel.send("alive")

    def _tick(self, elapsed_s: float) -> None:
        is_blocked = not self._has_turned
        holder = self._holder() if is_blocked else None
        if not is_blocked:
            self._has_turned = False
            self._loop.call_soon_threadsafe(self._mark_turn)
        for call in [holder] if holder else tuple(self._running):
            if call is not holder and call.outcome.done() and not call.threads:
                self._running.discard(call)
                call.task = None  # Through the call, `_owners` would keep its own key alive.
            elif call is holder or not call.is_paused or call.left_s <= 0 or call.outcome.done():
                self._charge(call, elapsed_s, call is holder)

    def _charge(self, call: Call, elapsed_s: float, holds_loop: bool) -> None:
        had_time = call.left_s > 0
        call.left_s -= elapsed_s
        if call.left_s > 0:
            return
        if had_time:
            call.interrupt_threads()
            self._loop.call_soon_threadsafe(call.expire)
            children.kill(call.scope)
        if call.left_s > -_GRACE_S:
            if holds_loop:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMIN)
        elif holds_loop or not call.outcome.done():
            self._channel.send({"stuck": call.number if holds_loop else None})
        else:
            # Its thread is deep in C code, and may burn a core for ever.
            self._running.discard(call)
            self._channel.send("draining")


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _report(error: BaseException) -> str:
    """The user's traceback. Its last line, which the model is told, is the whole message."""
    report, summary = results.user_traceback(error), _one_line(describe(error))
    return report if report.endswith(summary) else f"{report}\n{summary}"
