"""Images on the GPU's path, where items share a call of the tower and graphs replay decoding."""

import pytest

from support.seeing import Row, Scene

ROWS = [
    Row("<image>What is this?", (0,)),
    Row("What is this?"),
    Row("Compare <image> with <image>.", (3, 0)),
]


@pytest.mark.slow
def test_graphs_decode_at_the_positions_of_mrope_after_a_prefill_in_chunks(
    gpu, train, vision_model, tmp_path
):
    scene = Scene(vision_model("qwen3_vl"), ROWS, tmp_path)
    chunked = ["rollout.max_num_batched_tokens=8", "data.max_response_length=6"]
    with gpu.logging() as calls:
        run = train(*scene.settings(), *chunked)
    assert any(call.kind == "replay" for call in calls)
    assert run.metrics[1]["perf/tower_backward_passes"] == 2
    scene.assert_step(run)
