"""Asynchronous runs, checked version by version against their checkpoints in transformers."""

from collections.abc import Callable
from operator import itemgetter
from pathlib import Path

import torch

from support import oracle
from support.data import make_rows, write_rows
from support.runs import Run

GATES = Path(__file__).with_name("gates.py")
GATED_REWARD = f"custom_reward_function.path={GATES}"
# One step at this rate changes log-probs by far more than the oracle's tolerance.
RATE = 3e-3
# The sampler has few slots and many prompts ahead, so a step ends in the middle of responses.
BUSY = [
    "data.train_batch_size=2",
    "actor.ppo_mini_batch_size=2",
    "rollout.n=2",
    "rollout.max_num_seqs=6",
    "data.max_response_length=24",
    "data.shuffle=false",
    f"actor.optim.lr={RATE}",
    "trainer.save_freq=1",
    "reward.num_workers=1",
    "rollout.agent.num_workers=1",
]
VALIDATING = ["trainer.test_freq=1", "data.val_max_samples=2"]


def asynchronous(staleness: int, mode: str = "colocate_async") -> list[str]:
    """It may run as many batches ahead as the bound allows."""
    return [
        *BUSY,
        f"trainer.v1.trainer_mode={mode}",
        f"trainer.v1.sampler.max_off_policy_threshold={staleness + 1}",
        f"trainer.v1.{mode}.num_warmup_batches={max(staleness, 1)}",
    ]


def numbered_rows(folder: Path, count: int, extra_infos: dict[int, dict]) -> str:
    rows = make_rows(count)
    for index, extra_info in extra_infos.items():
        rows[index]["extra_info"] |= extra_info
    return f"data.train_files={write_rows(folder / 'numbered.jsonl', rows)}"


def steps_of(run: Run) -> range:
    return range(1, run.latest + 1)


def rows_of(run: Run, step: int) -> list[int]:
    return [int(group[0]["gts"]) for group in oracle.groups(run.samples(step))]


def versions_of(sample: dict) -> torch.Tensor:
    """The version that drew each of the model's own tokens."""
    return oracle.own(sample, itemgetter("weight_versions"))


def spans(run: Run) -> int:
    """How many trained samples have tokens of several versions."""
    samples = (sample for step in steps_of(run) for sample in run.samples(step))
    return sum(len(versions_of(sample).unique()) > 1 for sample in samples)


def assert_each_row_once_an_epoch(run: Run, rows: int, epochs: int) -> None:
    trained = [row for step in steps_of(run) for row in rows_of(run, step)]
    by_epoch = [sorted(trained[start : start + rows]) for start in range(0, len(trained), rows)]
    assert by_epoch == [list(range(rows))] * epochs


def stale_update(actor: oracle.Learner, samples: list[dict], _step: int = 0) -> None:
    oracle.update_actor(actor, oracle.with_grpo_advantages(samples), weight_cap=2.0)


class History:
    """A run that saved each version. `load` gives the model of a version, and 0 is the start."""

    def __init__(self, run: Run, load: Callable, prepare: Callable[[dict], dict] = dict):
        self.run, self.load = run, load
        self.models = {version: load(version) for version in [0, *run.saved_steps()]}
        self.samples = {step: [*map(prepare, run.samples(step))] for step in steps_of(run)}

    @classmethod
    def of(cls, run: Run, start: Path, load=oracle.load, role="actor", **options) -> "History":
        return cls(run, lambda it: load(run.model(it, role) if it else start), **options)

    @torch.no_grad()
    def errors(self, sample: dict, versions: torch.Tensor) -> torch.Tensor:
        """How far each token's recorded log-prob is from the one that `versions` give it."""
        errors = oracle.own(sample, itemgetter("log_probs"))
        for version in versions.unique().tolist():
            errors -= oracle.log_probs(self.models[version], sample) * (versions == version)
        return errors.abs()

    def assert_log_probs(self, staleness: int) -> int:
        """Each token is a sample of its version, within the bound. Returns the worst staleness."""
        worst, period = 0, self.run.saved_steps()[0]
        for step, samples in self.samples.items():
            for sample in samples:
                versions = versions_of(sample)
                assert step - 1 - staleness <= versions.min() <= versions.max() < step
                assert self.errors(sample, versions).max() < 1e-4, (step, sample["uid"], versions)
                worst = max(worst, step - 1 - int(versions.min()))
            # The check would notice if the versions were off by one publication.
            assert max(self.errors(it, versions_of(it) + period).max() for it in samples) > 1e-2
        return worst

    def assert_updates(self, update=stale_update, role="actor", learner=oracle.Learner) -> None:
        """Redoes each step from the latest checkpoint, with one optimiser throughout."""
        redone = learner(self.load(0), lr=RATE)
        for step, samples in self.samples.items():
            update(redone, samples, step)
            redone.assert_metrics(self.run.metrics[step], role)
            if step in self.models:
                redone.assert_same_change(self.models[step])
                redone.go_on_from(self.models[step])

    def assert_validations(self) -> None:
        for step in self.run.saved_steps():
            samples = self.run.validation(step)
            assert {int(it) for sample in samples for it in versions_of(sample)} == {step}
            oracle.assert_log_probs(self.models[step], samples)
