"""Workers in other processes are sent their images, and their replacements are sent them again."""

import pytest

from support.faults import Sabotage, faults_in
from support.runs import steps, tokens
from support.seeing import Row, Scene

pytestmark = pytest.mark.usefixtures("cluster")

ROWS = [Row("<image>What is this?", (0,)), Row("What is this?"), Row("Open it.", (), "tool_agent")]


def test_a_run_on_images_outlives_a_worker_and_samples_as_one_worker_does(
    train, vision_model, tmp_path
):
    scene = Scene(vision_model("qwen3_vl"), ROWS, tmp_path)
    settings = [*scene.settings(), steps(2), "trainer.total_epochs=2", "trainer.save_freq=1"]
    sabotage = Sabotage(tmp_path / "run")
    sabotage.while_updating(step=2)
    run = train(*settings, "trainer.n_workers_per_node=2", *sabotage.settings())
    assert [(fault["phase"], fault["step"]) for fault in faults_in(run.folder)] == [("updating", 2)]
    alone = train(*settings, name="alone")
    for step in (1, 2):
        assert tokens(run, step) == tokens(alone, step)
        norms = [it.metrics[step]["actor/grad_norm"] for it in (run, alone)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
