"""Samplers on devices of their own start beside the learners, and are replaced with them."""

import pytest

from support.data import read_lines
from support.faults import Sabotage, faults_in, workers_in

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_lost_sampler_is_named_in_each_phase_and_the_run_goes_on(train, tmp_path):
    sabotage = Sabotage(tmp_path / "run", rank=2)
    sabotage.while_sampling(step=1)
    sabotage.while_others_update(step=2)
    sabotage.while_receiving_weights(step=3)
    run = train(
        "trainer.v1.trainer_mode=separate_async",
        "trainer.n_workers_per_node=2",
        "trainer.total_training_steps=3",
        "trainer.max_restarts=2",
        "trainer.save_freq=1",
        "rollout.max_num_seqs=2",
        *sabotage.settings(),
        status=1,
    )
    assert "samplers: 1 worker (1 data-parallel x 1 tensor-parallel) on 1 node shared" in run.err
    names = [(worker["side"], worker["rank"]) for worker in workers_in(run.folder)]
    assert names == [("learner", 0), ("learner", 1), ("sampler", 0)]

    faults = faults_in(run.folder)
    moments = [("sampling", 1), ("updating", 2), ("publishing", 3)]
    assert [(fault["phase"], fault["step"]) for fault in faults] == moments
    for fault in faults:
        assert (fault["side"], fault["rank"]) == ("sampler", 0)
        assert sabotage.delay(fault) < 10
        assert (
            f"sampler 0 on {fault['host']} (127.0.0.1), pid {fault['pid']}: while {fault['phase']} "
            f"in step {fault['step']}, it was killed by SIGKILL"
        ) in run.err
    assert [fault["restarted"] for fault in faults] == [True, True, False]
    assert "Going on after step 1" in run.err
    assert [line["step"] for line in read_lines(run.folder / "metrics.jsonl")] == [1, 2]
    assert len({sample["input"] for step in range(1, 4) for sample in run.samples(step)}) == 12
