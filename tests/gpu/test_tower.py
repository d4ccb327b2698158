"""The vision tower on a GPU's path, in the emulator."""

import pytest

from support.runs import KL_LOSS, PPO, assert_same_weights, steps
from support.seeing import Row, Scene

OFFLOADS = [
    "actor.fsdp_config.optimizer_offload=true",
    "critic.model.fsdp_config.optimizer_offload=true",
    "critic.model.fsdp_config.param_offload=true",
    "ref.fsdp_config.param_offload=true",
]


@pytest.mark.slow
def test_offloading_changes_no_bit_with_or_without_an_image(gpu, train, vision_model, tmp_path):
    model = vision_model("idefics3")
    scene = Scene(model, [Row("<image>What is this?", (0,)), Row("What is this?")], tmp_path)
    settings = [*scene.settings(), *PPO, *KL_LOSS, f"critic.model.path={model}", steps(2)]
    settings += ["rollout.dtype=bfloat16", "data.max_response_length=3"]
    settings += ["actor.ppo_mini_batch_size=1"]
    offloaded = train(*settings, *OFFLOADS, name="offloaded")
    assert offloaded.metrics[2]["perf/tower_backward_passes"] == 2
    assert_same_weights(offloaded, train(*settings))
