"""An image costs the vision tower no more passes than it must."""

import pytest

from support.runs import KL_LOSS, assert_same_weights, steps, tokens
from support.seeing import Row, Scene

ROWS = [
    Row("<image>What is this?", (0,)),
    Row("Compare <image> with <image>.", (2, 0)),
    Row("Look for <image> in the album.", (1,), "tool_agent"),
]
STEPS = [steps(2), "trainer.total_epochs=2", "actor.optim.lr=1e-2"]


def passes(run) -> list[tuple[float, float]]:
    names = ["perf/tower_forward_passes", "perf/tower_backward_passes"]
    return [tuple(run.metrics[step].get(name, 0) for name in names) for step in (1, 2)]


@pytest.mark.parametrize(
    ("is_frozen", "expected"), [(True, [(2, 0), (0, 0)]), (False, [(4, 2), (2, 2)])]
)
def test_the_passes_of_an_actor_and_its_reference(
    train, vision_model, tmp_path, is_frozen, expected
):
    scene = Scene(vision_model("qwen2_5_vl"), ROWS[:2], tmp_path)
    settings = [*KL_LOSS, "actor.ppo_micro_batch_size_per_gpu=1"]
    run = train(*scene.settings(), *STEPS, *settings, f"actor.freeze_vision_tower={is_frozen}")
    assert passes(run) == expected
    assert run.metrics[2]["training/rollout_probs_diff_max"] < 1e-5


def test_a_resumed_run_whose_images_have_other_ids_ends_on_the_same_bits(
    train, vision_model, tmp_path
):
    scene = Scene(vision_model("qwen3_vl"), ROWS, tmp_path)
    settings = [*scene.settings(), *STEPS, "trainer.save_freq=1"]
    whole = train(*settings, name="whole")
    assert all(forward == backward > 3 for forward, backward in passes(whole))
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole.checkpoint(1)}"]
    resumed = train(*settings, *resume, name="resumed")
    assert any(map(scene.shown_by_tools, resumed.samples(2)))
    assert tokens(resumed, 2) == tokens(whole, 2)
    assert_same_weights(whole, resumed)


def test_kept_activations_save_a_pass_and_change_no_bit(train, vision_model, tmp_path):
    scene = Scene(vision_model("idefics3"), ROWS[:2], tmp_path)
    kept = train(*scene.settings(), *STEPS)
    again = train(
        *scene.settings(), *STEPS, "model.enable_gradient_checkpointing=true", name="again"
    )
    assert (passes(kept), passes(again)) == ([(2, 2)] * 2, [(4, 2)] * 2)
    assert [it["log_probs"] for it in kept.samples()] == [it["log_probs"] for it in again.samples()]
    assert_same_weights(kept, again)
