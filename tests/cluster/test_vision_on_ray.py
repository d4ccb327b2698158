"""Steps on images over several workers, redone in transformers."""

import pytest

from support.seeing import Row, Scene

SHORT = ["data.max_response_length=12", "trainer.n_workers_per_node=2"]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_a_replica_that_gets_no_image(cluster, train, vision_model, tmp_path, name):
    rows = [Row("<image>What is this?", (0,)), Row("What is this, with no picture?")]
    scene = Scene(vision_model(name), rows, tmp_path)
    run = train(*scene.settings(), *SHORT, "rollout.tensor_model_parallel_size=1")
    assert "(2 data-parallel x 1 tensor-parallel)" in run.err
    # Each replica with the image would have taken it through its own tower.
    assert run.metrics[1]["perf/tower_forward_passes"] == 1
    assert run.metrics[1]["perf/tower_backward_passes"] == 1
    scene.assert_step(run)


def test_a_tensor_split_with_deepstack(cluster, train, vision_model, tmp_path):
    rows = [Row("<image> or <image>?", (0, 2)), Row("Neither."), Row("And <video>?")]
    scene = Scene(vision_model("qwen3_vl"), rows, tmp_path)
    run = train(*scene.settings(), *SHORT, "rollout.tensor_model_parallel_size=2")
    assert "(1 data-parallel x 2 tensor-parallel)" in run.err
    scene.assert_step(run)
