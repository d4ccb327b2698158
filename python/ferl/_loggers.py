"""`trainer.logger`: each service through its own client."""

import contextlib
import hashlib
import importlib
import inspect
import itertools
import json
import math
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from ._errors import FerlError, describe, problem

# The input, the output and the score of a validation response.
Sample = tuple[str, str, float | None]
_SAMPLE_COLUMNS = ["input", "output", "score"]
Status = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True)
class Run:
    project: str
    experiment: str
    folder: Path
    settings: dict[str, Any]
    is_resumed: bool

    @property
    def only_validates(self) -> bool:
        """A run that only validates adds to the folder's history, and repeats no step."""
        return bool(self.settings.get("trainer", {}).get("val_only"))

    def resumed_step(self) -> int:
        """The step of the checkpoint that a resumed run goes on from."""
        return int((self.folder / "latest_checkpointed_iteration.txt").read_text())

    def recall_id(self, service: str) -> str | None:
        """The id under which a service knows the run that this one continues."""
        return self.last_id(service) if self.is_resumed else None

    def last_id(self, service: str) -> str | None:
        """The id of the run that last used this folder."""
        file = self.folder / f"{service}_run_id.txt"
        return file.read_text().strip() if file.is_file() else None

    def keep_id(self, service: str, run_id: str) -> None:
        (self.folder / f"{service}_run_id.txt").write_text(f"{run_id}\n")


class Logger(Protocol):
    def log(self, step: int, metrics: dict[str, float]) -> None: ...
    def log_samples(self, step: int, samples: list[Sample]) -> None: ...
    def finish(self, status: Status) -> None: ...


class Guarded:
    """The logger of a given name, with every failure as a `FerlError`.

    One that fails to start for a reason that may pass is started again at each call.
    """

    def __init__(self, name: str, run: Run) -> None:
        self._name = name
        if name not in _LOGGERS:
            remedy = f"choose among console, {', '.join(_LOGGERS)}"
            raise problem("trainer.logger", f"there is no logger `{name}`", remedy)
        self._run = run
        self._logger: Logger | None = None
        try:
            self._started()
        except FerlError:
            raise
        except (Exception, SystemExit):
            pass  # The next call reports it, unless it has passed by then.

    def log(self, step: int, metrics: dict[str, float]) -> None:
        with self._explaining():
            self._started().log(step, metrics)

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        with self._explaining():
            self._started().log_samples(step, samples)

    def finish(self, status: Status) -> None:
        with self._explaining():
            self._started().finish(status)

    def _started(self) -> Logger:
        self._logger = self._logger or _LOGGERS[self._name](self._run)
        return self._logger

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except FerlError:
            raise
        except (Exception, SystemExit) as error:
            remedy = "check its settings; the run's metrics.jsonl has every metric"
            raise problem(self._name, describe(error), remedy) from None


class File:
    """A copy of the metrics where verl's variables ask for one."""

    def __init__(self, run: Run) -> None:
        self._path = None
        if path := os.environ.get("VERL_FILE_LOGGER_PATH"):
            self._path = Path(path).expanduser()
        elif root := os.environ.get("VERL_FILE_LOGGER_ROOT"):
            self._path = Path(root, run.project, f"{run.experiment}.jsonl").expanduser()
        if self._path and self._path.resolve() == (run.folder / "metrics.jsonl").resolve():
            self._path = None
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("a" if run.is_resumed or run.only_validates else "w").close()
            if run.is_resumed and not run.only_validates and self._path.is_file():
                _drop_lines_after(self._path, run.resumed_step())

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if self._path:
            data = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
            with self._path.open("a") as file:
                print(json.dumps({"step": step, "data": data}), file=file)

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        """The file holds only metrics."""

    def finish(self, status: Status) -> None:
        """Each line was closed as it was written."""


def _drop_lines_after(path: Path, step: int) -> None:
    """Cuts off the steps that a resumed run takes again."""
    with path.open("r+b") as file:
        while line := file.readline():
            found = re.match(rb'{"step": (\d+)', line)
            if found and int(found[1]) > step:
                file.truncate(file.tell() - len(line))
                return


class TensorBoard:
    """TensorBoard draws all the event files of a folder as one run."""

    def __init__(self, run: Run) -> None:
        _client("tensorboard")
        writing = importlib.import_module("torch.utils.tensorboard")
        folder, run_id = self._place(run)
        # Readers sort the files by name, which gives their order only if their seconds differ.
        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)
        # Readers forget what earlier files hold from this step on. Some ignore the first such mark
        # in a folder, so a fresh run writes one too.
        first_step = run.resumed_step() + 1 if run.is_resumed else 0
        self._writer = writing.SummaryWriter(
            folder,
            purge_step=None if run.only_validates else first_step,
            filename_suffix=f".{run_id}",
        )
        run.keep_id("tensorboard", run_id)

    @staticmethod
    def _place(run: Run) -> tuple[Path, str]:
        """A folder that holds the events of no other run, and the id that ends this run's files."""
        shared = os.environ.get("TENSORBOARD_DIR")
        root = Path(shared).expanduser() if shared else run.folder / "tensorboard"
        last_id = run.last_id("tensorboard")
        run_id = last_id or uuid.uuid4().hex[:8]
        own = root / f"{run.experiment}-{run_id}"
        folder = own if own.is_dir() else root
        files = list(folder.glob("*tfevents*"))
        # Earlier releases kept no id.
        are_all_ours = not shared or (run.is_resumed and not last_id)
        ours = [file for file in files if are_all_ours or file.suffix == f".{run_id}"]
        goes_on = run.is_resumed or run.only_validates
        if ours and not goes_on:
            places = (folder / "superseded" / str(number) for number in itertools.count(1))
            aside = next(place for place in places if not place.exists())
            aside.mkdir(parents=True)
            for file in ours:
                file.rename(aside / file.name)
        is_taken = len(ours) < len(files) and not (goes_on and ours)
        return own if is_taken else folder, run_id

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        # Indented, so that Markdown shows a model's text as it is.
        blocks = [
            f"**{column}**\n\n    " + "\n    ".join(str(value).splitlines())
            for sample in samples
            for column, value in zip(_SAMPLE_COLUMNS, sample, strict=True)
        ]
        self._writer.add_text("val/generations", "\n\n".join(blocks), step)

    def finish(self, status: Status) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, run: Run) -> None:
        self._wandb = _client("wandb")
        # A run that the user's own program opened, as in a sweep, is theirs to finish.
        self._is_ours = self._wandb.run is None
        with _without_arguments():
            self._run = self._start(run) if self._is_ours else self._wandb.run
        # W&B's own counter drops a step that it has seen, as after a resume from an earlier
        # checkpoint. An axis of ours does not.
        self._run.define_metric("*", step_metric="step")

    def _start(self, run: Run) -> Any:
        is_online = self._wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        if is_online and not self._log_in():
            remedy = "run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
            raise problem("wandb", "you are not logged in", remedy)
        run_id = os.environ.get("WANDB_RUN_ID") or run.recall_id("wandb") or uuid.uuid4().hex[:8]
        started = self._wandb.init(
            project=run.project,
            name=run.experiment,
            id=run_id,
            resume="allow" if is_online else None,
            config=run.settings,
            dir=os.environ.get("WANDB_DIR") or run.folder,
        )
        run.keep_id("wandb", started.id)
        return started

    def _log_in(self) -> bool:
        """Logs in without a prompt. An older client can only be told to give the prompt up."""
        can_skip_prompt = "prompt" in inspect.signature(self._wandb.login).parameters
        options = {"prompt": False} if can_skip_prompt else {"timeout": 1}
        return bool(self._wandb.login(verify=False, **options))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        table = self._wandb.Table(columns=_SAMPLE_COLUMNS, data=list(map(list, samples)))
        self._run.log({"val/generations": table, "step": step}, commit=False)

    def finish(self, status: Status) -> None:
        if self._is_ours:
            # W&B's own handler of Ctrl-C gives 255, and the run then shows as killed.
            self._run.finish(exit_code={"finished": 0, "failed": 1, "interrupted": 255}[status])


@contextlib.contextmanager
def _without_arguments() -> Iterator[None]:
    """W&B records the command line, where a secret stands as it was typed."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


class MLflow:
    def __init__(self, run: Run) -> None:
        self._mlflow = _client("mlflow")
        self._client = self._mlflow.MlflowClient()
        active = self._mlflow.active_run()
        self._is_ours = active is None
        known = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        self._unsent_parameters: list[Any] = []
        if known := known or run.recall_id("mlflow"):
            self._id: str = known
            self._client.update_run(known, status="RUNNING")
        else:
            self._id = self._start(run)
        run.keep_id("mlflow", self._id)
        # To fail now would leave this run open, and the next attempt would start a second.
        with contextlib.suppress(Exception):
            self._send_parameters()

    def _start(self, run: Run) -> str:
        found = self._client.get_experiment_by_name(run.project)
        experiment = found.experiment_id if found else self._client.create_experiment(run.project)
        run_id: str = self._client.create_run(experiment, run_name=run.experiment).info.run_id
        self._unsent_parameters = [
            self._mlflow.entities.Param(_mlflow_key(key), str(value))
            for key, value in _flatten(run.settings)
        ]
        return run_id

    def _send_parameters(self) -> None:
        if self._unsent_parameters:
            self._client.log_batch(self._id, params=self._unsent_parameters)
            self._unsent_parameters = []

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        batch = [
            self._mlflow.entities.Metric(_mlflow_key(key), value, now, step)
            for key, value in metrics.items()
        ]
        self._client.log_batch(self._id, metrics=batch)
        self._send_parameters()

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        rows = [dict(zip(_SAMPLE_COLUMNS, sample, strict=True)) for sample in samples]
        self._client.log_text(self._id, json.dumps(rows, indent=2), f"generations/{step}.json")

    def finish(self, status: Status) -> None:
        if self._is_ours:
            names = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
            self._client.set_terminated(self._id, names[status])


_LOGGERS: dict[str, Callable[[Run], Logger]] = {
    "file": File,
    "wandb": WeightsAndBiases,
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
}


def _client(name: str) -> Any:
    with contextlib.suppress(ModuleNotFoundError):
        module = importlib.import_module(name)
        # A folder of logs in the working directory imports too, as an empty package.
        if getattr(module, "__file__", None):
            return module
    raise problem(name, "it is not installed", f"run pip install 'ferl[{name}]'")


def _mlflow_key(key: str) -> str:
    """MLflow's keys must be short, normal, relative paths. verl also spells `@` so."""
    parts = re.sub(r"[^\w./ :-]", "_", key.replace("@", "_at_")).split("/")
    name = "/".join(part if part.strip(".") else "_" * len(part) for part in parts if part)
    if len(name) <= 250:
        return name
    # The middle goes, since the ends say what is measured.
    return f"{name[:120]}_{hashlib.sha256(key.encode()).hexdigest()[:8]}_{name[-120:]}"


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
