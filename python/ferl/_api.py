"""The commands as functions."""

from __future__ import annotations

import contextlib
import inspect
import operator
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ._errors import FerlError, problem
from ._identity import checksum
from ._interrupts import INTERRUPTED, Interrupts
from ._plugins import REGISTRY
from ._rows import hand_over
from ._session import open_session
from ._values import encode_settings

if TYPE_CHECKING:
    from ._native import Session

Ending = Literal["finished", "already_finished", "interrupted", "dry_run"]
PathLike = str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]]
Reward = Callable[..., Any]


@dataclass(frozen=True)
class Result:
    """How a run ended, and what it left."""

    step: int
    """The last step that was completed."""
    folder: Path | None
    """The run's folder, if it has one."""
    checkpoint: Path | None
    """The newest `global_step_N` that the run wrote or resumed from."""
    metrics: dict[str, float]
    """Of the last step, or of the evaluation."""
    ending: Ending


def train(
    settings: Mapping[str, Any] | None = None,
    *overrides: str,
    config: PathLike | None = None,
    recipe: str | None = None,
    train_data: Rows | None = None,
    val_data: Rows | None = None,
    reward: Reward | None = None,
    dry_run: bool = False,
) -> Result:
    """Trains with reinforcement learning, as `ferl train` does. Ctrl-C saves and returns.

    Args:
        settings: verl's keys, nested or dotted. They win over `config`, which wins over `recipe`.
        overrides: `key=value` in the command line's syntax. They win over all else.
        config: A YAML file of settings.
        recipe: As `--recipe`.
        train_data: Rows in place of `data.train_files`: dicts, a `datasets.Dataset` or a pandas
            frame.
        val_data: The same for `data.val_files`.
        reward: A function with verl's signature, sync, async or batch. It runs in this process.
        dry_run: Check everything, print the plan and stop.

    Raises:
        FerlError: With every problem that was found.
    """
    request = Request(settings, overrides, config, recipe, train_data, val_data, reward, dry_run)
    with _session() as session:
        return Result(*session.train(request, REGISTRY))


def evaluate(
    settings: Mapping[str, Any] | None = None,
    *overrides: str,
    config: PathLike | None = None,
    recipe: str | None = None,
    val_data: Rows | None = None,
    reward: Reward | None = None,
    dry_run: bool = False,
) -> Result:
    """Scores `model.path` on the validation data, as `ferl eval` does. See `train`."""
    request = Request(settings, overrides, config, recipe, None, val_data, reward, dry_run)
    with _session() as session:
        return Result(*session.evaluate(request, REGISTRY))


def sft(
    settings: Mapping[str, Any] | None = None,
    *overrides: str,
    config: PathLike | None = None,
    train_data: Rows | None = None,
    val_data: Rows | None = None,
    dry_run: bool = False,
) -> Result:
    """Fine-tunes on conversations, as `ferl sft` does. See `train`."""
    request = Request(settings, overrides, config, None, train_data, val_data, None, dry_run)
    with _session() as session:
        return Result(*session.sft(request, REGISTRY))


def export(
    source: PathLike,
    output: PathLike,
    *,
    dtype: Literal["float32", "bfloat16"] = "float32",
    base_model: PathLike | None = None,
) -> Path:
    """Writes a run, a checkpoint or an adapter as a plain Hugging Face model in `output`.

    `base_model` replaces the model that an adapter names.
    """
    base = None if base_model is None else _path(base_model)
    with _session(reports_interruption=False) as session:
        session.export(_path(source), _path(output), dtype, base)
    return Path(_path(output))


def log_probs(
    model: PathLike,
    prompt_ids: Iterable[Iterable[int]],
    response_ids: Iterable[Iterable[int]],
    temperature: float = 1.0,
) -> list[list[float]]:
    """The learner's log-prob of each token of each response after its prompt, in f32."""
    prompts, responses = _ids("prompt_ids", prompt_ids), _ids("response_ids", response_ids)
    with _session(reports_interruption=False) as session:
        return session.log_probs(_path(model), prompts, responses, temperature)


def cli(argv: Sequence[PathLike] | None = None) -> int:
    """Runs the `ferl` command in this process, and returns its exit status.

    `argv` lacks the program's name, and is `sys.argv[1:]` by default.
    """
    return run_command(sys.argv[1:] if argv is None else argv, owns_process=False)


def run_command(argv: Sequence[PathLike], owns_process: bool) -> int:
    arguments = [os.fspath(argument) for argument in argv]
    if arguments[:1] == ["doctor"]:
        from . import _doctor

        return _doctor.main(arguments[1:])
    interrupts = Interrupts(owns_process)
    try:
        with open_session(interrupts) as session:
            status = session.cli(arguments, REGISTRY)
    except FerlError as error:  # The native module, which reports all others, did not load.
        for subject, cause, remedy in error.problems:
            print(f"error: {subject}: {cause}\nhint: {remedy}", file=sys.stderr)
        return 1
    return INTERRUPTED if interrupts.has_abandoned else status


class Request:
    """The arguments of a run, in the form that the native module reads."""

    def __init__(
        self,
        settings: Mapping[str, Any] | None,
        overrides: Sequence[str],
        config: PathLike | None,
        recipe: str | None,
        train_data: Rows | None,
        val_data: Rows | None,
        reward: Reward | None,
        dry_run: bool,
    ) -> None:
        self.values = encode_settings({} if settings is None else settings)
        self.overrides = list(overrides)
        self.config = config
        self.recipe = recipe
        self.dry_run = bool(dry_run)
        self.train_rows = None if train_data is None else hand_over("train_data", train_data)
        self.val_rows = None if val_data is None else hand_over("val_data", val_data)
        self.reward = None
        self.reward_checksum = None if reward is None else checksum(reward)
        if reward is not None:
            from ._host import Caller, provide_verl

            provide_verl()
            self.reward = Caller(reward)
            if _takes_lists(reward):
                self.overrides.insert(0, "reward.reward_manager.name=batch")


@contextlib.contextmanager
def _session(reports_interruption: bool = True) -> Iterator[Session]:
    """Afterwards, passes on a signal whose purpose the call has not served."""
    interrupts = Interrupts(owns_process=False)
    try:
        with open_session(interrupts) as session:
            yield session
    except FerlError as error:
        if not interrupts.has_abandoned:
            raise error.with_traceback(None) from None
    if interrupts.received and interrupts.received != signal.SIGINT:
        signal.raise_signal(interrupts.received)
    if interrupts.has_abandoned or (interrupts.received and not reports_interruption):
        raise KeyboardInterrupt


def _takes_lists(reward: Reward) -> bool:
    try:
        return "solution_strs" in inspect.signature(reward).parameters
    except (TypeError, ValueError):
        return False


def _path(path: PathLike) -> str:
    return os.path.expanduser(path)


def _ids(name: str, rows: Iterable[Iterable[int]]) -> list[list[int]]:
    with contextlib.suppress(TypeError):
        ids = [[operator.index(token) for token in row] for row in rows]
        if all(0 <= token < 2**32 for row in ids for token in row):
            return ids
    raise problem(name, "these are not rows of token ids", "give lists such as [[1, 2], [3]]")
