"""Calls a reward function the way verl does."""

import asyncio
import functools
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from . import results
from .isolation import children, forks, tasks
from .isolation.scope import Scope, within
from .loading import RefusalError

SAMPLE_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


class Caller:
    """A reward function, sync or async, behind the driver's JSON requests.

    The first request sets it up, and each later one scores a sample or a batch.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._batch = False
        self._kwargs: dict[str, Any] = {}
        self.is_async = inspect.iscoroutinefunction(function) or (
            callable(function) and inspect.iscoroutinefunction(type(function).__call__)
        )

    def __call__(self, request_text: str) -> str:
        """Answers one request. Any thread may call it; async calls share one event loop."""
        request = json.loads(request_text)
        if request["request"] == "score":
            return results.encode(self._score_on_thread(request))
        children.tag_new_processes()
        try:
            return results.encode(self.set_up(request))
        except RefusalError as refusal:
            return results.encode(refusal.reply())

    def set_up(self, request: dict[str, Any]) -> dict[str, Any]:
        self._batch = request["batch"]
        self._kwargs = request["kwargs"]
        name = getattr(self._function, "__name__", type(self._function).__name__)
        self._check_signature(name)
        described = {"name": name, "is_async": self.is_async}
        return {"ready": described | {"takes_ground_truth": self._takes_ground_truth()}}

    def score(self, request: dict[str, Any], scope: Scope | None = None) -> dict[str, Any]:
        scope = scope or Scope()
        try:
            with within(scope), forks.ending_children():
                returned = self._function(**self._arguments(request["samples"]))
            if inspect.isawaitable(returned):
                finishing = self._finish(request, scope, lambda: returned)
                return asyncio.run_coroutine_threadsafe(finishing, _background_loop()).result()
            return self._reply(request, returned)
        except BaseException as error:  # `sys.exit()` in a grader fails only its sample.
            return _failed(request, results.raised(error))

    async def score_async(self, request: dict[str, Any]) -> dict[str, Any]:
        arguments = self._arguments(request["samples"])
        return await self._finish(request, Scope(), lambda: self._function(**arguments))

    def _score_on_thread(self, request: dict[str, Any]) -> dict[str, Any]:
        """The driver can only abandon an overdue thread, so the call's processes are ended here."""
        if self.is_async:
            return self.score(request)
        scope, expired = Scope(), threading.Event()

        def expire() -> None:
            expired.set()
            children.kill(scope)

        timer = threading.Timer(min(request["timeout_s"], threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        timer.start()
        reply = self.score(request, scope)
        timer.cancel()
        return _timed_out(request, scope) if expired.is_set() else reply

    async def _finish(
        self, request: dict[str, Any], scope: Scope, start: Callable[[], Awaitable[Any]]
    ) -> dict[str, Any]:
        """Awaits the function, and cancels it at the time limit."""
        task = asyncio.current_task()
        assert task is not None
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = task.cancel()
            children.kill(scope)  # Its clean-up may wait for them.

        timer = asyncio.get_running_loop().call_later(request["timeout_s"], expire)
        try:
            with within(scope):
                returned = await tasks.guarded(start())
            if not expired:
                return self._reply(request, returned)
        except BaseException as error:
            if not expired:
                return _failed(request, results.raised(error))
        finally:
            timer.cancel()
        return _timed_out(request, scope)

    def _arguments(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        if self._batch:
            given = {f"{key}s": [sample[key] for sample in samples] for key in SAMPLE_ARGUMENTS}
        else:
            given = {key: samples[0][key] for key in SAMPLE_ARGUMENTS}
        return given | self._kwargs

    def _reply(self, request: dict[str, Any], returned: object) -> dict[str, Any]:
        if self._batch:
            return _scored(request, results.batch_outcomes(returned, len(request["samples"])))
        return _scored(request, [results.outcome(returned)])

    def _takes_ground_truth(self) -> bool:
        try:
            names = inspect.signature(self._function).parameters
        except (TypeError, ValueError):  # Some compiled functions have no signature.
            return False
        return "ground_truth" in names or "ground_truths" in names

    def _check_signature(self, name: str) -> None:
        if not callable(self._function):
            raise RefusalError(
                "reward", f"the reward is a {name}, which cannot be called", "pass a function"
            )
        try:
            # A decorator may take other arguments than the function that it wraps.
            signature = inspect.signature(self._function, follow_wrapped=False)
        except (TypeError, ValueError):  # Some compiled functions have no signature.
            return
        arguments = self._arguments([dict.fromkeys(SAMPLE_ARGUMENTS)])
        try:
            signature.bind(**arguments)
        except TypeError as error:
            if not self._batch and "solution_strs" in signature.parameters:
                remedy = "it takes lists, so set reward.reward_manager.name=batch"
            elif self._batch and "solution_str" in signature.parameters:
                remedy = "it takes one sample, so set reward.reward_manager.name=naive"
            else:
                remedy = (
                    f"define it as {name}({', '.join(arguments)}); further arguments come from "
                    "reward.custom_reward_function.reward_kwargs"
                )
            code = getattr(self._function, "__code__", None)
            place = f"{code.co_filename}, line {code.co_firstlineno}" if code else "reward"
            cause = f"{name} cannot be called as a reward function: {error}"
            raise RefusalError(place, cause, remedy) from None


def _scored(request: dict[str, Any], outcomes: list[results.Outcome]) -> dict[str, Any]:
    return {"finished": {"id": request["id"], "outcome": outcomes}}


def _failed(request: dict[str, Any], failure: results.Outcome) -> dict[str, Any]:
    return _scored(request, [failure] * len(request["samples"]))


def _timed_out(request: dict[str, Any], scope: Scope) -> dict[str, Any]:
    children.kill(scope)
    detail = f"no result within {request['timeout_s']:g} s (reward.timeout_s)"
    return _failed(request, results.failure("timeout", detail))


_LOOP_LOCK = threading.Lock()


def _background_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole process, since users' clients and locks belong to their first."""
    with _LOOP_LOCK:
        return _start_loop()


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_task_factory(tasks.make_task)
    threading.Thread(target=loop.run_forever, name="ferl-reward-loop", daemon=True).start()
    return loop
