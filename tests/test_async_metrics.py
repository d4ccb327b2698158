"""An asynchronous run's metrics agree with its rollout files and with its own timings."""

import numpy as np
import pytest

from support import callers
from support.runs import steps

STEPS, PROMPTS, AHEAD = 6, 4, 2
PREFIXES = ("training/off_policy/", "fully_async/")


def versions(sample: dict) -> list[int]:
    pairs = zip(sample["weight_versions"], sample["response_mask"], strict=True)
    return [version for version, is_sampled in pairs if is_sampled]


def test_staleness_idle_shares_and_the_backlog(train, tmp_path):
    run = train(
        f"model.path={callers.write_model(tmp_path / 'model', 'qwen2', callers.SUMS)}",
        *callers.TOOLS,
        "data.max_response_length=80",
        "trainer.v1.trainer_mode=colocate_async",
        f"trainer.v1.colocate_async.num_warmup_batches={AHEAD}",
        steps(STEPS),
    )
    for step, metrics in run.metrics.items():
        oldest, newest = np.array([(min(it), max(it)) for it in map(versions, run.samples(step))]).T
        for name, values in {
            "spans": newest - oldest + 1,
            "staleness": step - 1 - newest,
            "staleness_worst": step - 1 - oldest,
        }.items():
            for statistic in (np.mean, np.max, np.min):
                found = metrics[f"training/off_policy/trajectory_{name}/{statistic.__name__}"]
                assert found == pytest.approx(statistic(values))
        assert metrics["fully_async/partial/partial_ratio"] == np.mean(newest > oldest)

        # On one device the sides take turns.
        collecting = metrics["timing_s/gen"] / metrics["timing_s/step"]
        updating = metrics["timing_s/update_actor"] / metrics["timing_s/step"]
        assert metrics["fully_async/trainer/idle_ratio"] == pytest.approx(collecting)
        assert updating / 2 < metrics["fully_async/rollouter/idle_ratio"] <= 1

        backlog = (
            metrics[f"fully_async/monitor/{it}_size"] for it in ("active_tasks", "queue/mq_queue")
        )
        assert sum(backlog) == PROMPTS * min(AHEAD, STEPS - step)
        times = [metrics[f"fully_async/processing_time/{it}"] for it in ("min", "tp50", "max")]
        assert times[0] > 0 and times == sorted(times)
    assert run.metrics[1]["fully_async/rollouter/idle_ratio"] < 1
    assert max(run.series("training/off_policy/trajectory_spans/max")) > 1


def test_a_synchronous_run_has_none_of_them(train):
    assert not [name for name in train().metrics[1] if name.startswith(PREFIXES)]
