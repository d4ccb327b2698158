"""Responses that span updates on the GPU's path, where each pause finds a pass in flight."""

from functools import partial

import pytest

from support import families, routers, staleness
from support.runs import steps
from support.staleness import History, asynchronous

SHORT = [*asynchronous(2), "data.max_response_length=10", steps(3)]
pytestmark = pytest.mark.slow


def test_no_state_or_graph_outlives_an_update(gpu, train, tmp_path):
    model = families.write_model(tmp_path / "hybrid", "qwen3_5_text")
    run = train(*SHORT, f"model.path={model}")
    assert gpu.graphs and staleness.spans(run) > 0
    History.of(run, model).assert_log_probs(staleness=2)


def test_routes_are_taken_from_under_a_pass_in_flight(gpu, train, tmp_path):
    model = families.write_model(tmp_path / "experts", "qwen3_moe")
    run = train(*SHORT, f"model.path={model}", "actor.router_replay.mode=R3")
    assert gpu.graphs and staleness.spans(run) > 0
    history = History.of(run, model)
    samplers = {version: routers.Routers(it, False) for version, it in history.models.items()}

    def update(actor, samples, _step):
        for sample in samples:
            actor.routers.record_versions(sample, samplers)
        staleness.stale_update(actor, samples)

    history.assert_updates(update, learner=partial(routers.Learner, replays=True, coefficient=0))
