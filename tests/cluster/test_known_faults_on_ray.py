"""The faults of docs/faults.md that take several workers to show."""

import pytest

from support.cluster import is_alive, wait_until
from support.data import make_rows, write_rows
from support.faults import Sabotage, faults_in, workers_in

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_groups_samples_differ_and_repeat_with_any_number_of_workers(train, tmp_path):
    def responses(workers: int, attempt: int) -> list[tuple[int, ...]]:
        run = train(
            f"data.train_files={write_rows(tmp_path / 'one.jsonl', make_rows(1))}",
            "data.train_batch_size=1",
            "actor.ppo_mini_batch_size=1",
            "rollout.n=8",
            "rollout.ignore_eos=true",
            f"trainer.n_workers_per_node={workers}",
            name=f"run-{workers}-{attempt}",
        )
        assert workers == 1 or len(workers_in(run.folder)) == workers
        return [tuple(sample["response_ids"]) for sample in run.samples()]

    first, *others = (responses(workers, attempt) for workers in (1, 4) for attempt in (1, 2))
    assert len(set(first)) == 8
    assert others == [first] * 3


def test_a_killed_worker_that_may_not_restart_ends_the_run_and_its_peer(train, tmp_path):
    sabotage = Sabotage(tmp_path / "run")
    sabotage.while_sampling(step=2)
    run = train(
        "trainer.n_workers_per_node=2",
        "trainer.total_training_steps=2",
        "trainer.max_restarts=0",
        "rollout.max_num_seqs=2",
        *sabotage.settings(),
        status=1,
    )
    (fault,) = faults_in(run.folder)
    assert not fault["restarted"] and sabotage.delay(fault) < 30
    assert "error: worker 1 on" in run.err
    assert "while sampling in step 2, it was killed by SIGKILL" in run.err
    wait_until(lambda: not any(is_alive(worker["pid"]) for worker in workers_in(run.folder)))
