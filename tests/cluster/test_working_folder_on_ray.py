"""No process of a cluster takes a user's file for one of Python's own modules."""

from support.faults import workers_in
from support.shadows import plant_shadows


def test_files_named_like_standard_modules_hide_nothing(train, tmp_path):
    plant_shadows(tmp_path)
    run = train("trainer.n_workers_per_node=2", "reward.num_workers=1")
    assert len(workers_in(run.folder)) == 2
    assert run.metrics[1]["actor/grad_norm"] > 0
