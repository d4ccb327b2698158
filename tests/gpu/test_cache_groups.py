"""Windows and recurrent states on the GPU's path: in graphs, and a pass ahead of the host."""

import pytest

from support import families, oracle
from support.callers import PLUGINS

EPISODES = [
    f"rollout.agent.environment={PLUGINS}:Corridor",
    "data.train_batch_size=2",
    "actor.ppo_mini_batch_size=2",
    "rollout.n=2",
    "data.max_response_length=110",
]


@pytest.mark.parametrize(
    ("name", "kernel", "is_cramped"),
    [
        ("qwen3_5_text", "delta_step", False),
        pytest.param("qwen3_5_text", "delta_step", True, marks=pytest.mark.slow),
        pytest.param("qwen2_windows", "attend_to_split", False, marks=pytest.mark.slow),
    ],
)
def test_replayed_episodes_have_transformers_log_probs(
    gpu, train, tmp_path, name, kernel, is_cramped
):
    model = families.write_model(tmp_path / "model", name)
    gpu.free = 0 if is_cramped else gpu.free
    run = train(*EPISODES, f"model.path={model}")
    assert "self-check" not in run.err
    assert gpu.counts["replays"] > 5 * gpu.counts["captures"]
    assert any(kernel in call.name for call in gpu.graphs[-1])
    assert run.metrics[1]["num_turns/max"] > 3
    assert (run.metrics[1]["agent/recomputed_tokens"] > 0) == is_cramped
    oracle.assert_log_probs(oracle.load(model), run.samples())
