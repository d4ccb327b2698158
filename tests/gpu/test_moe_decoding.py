"""A mixture of experts on the GPU's path, where a decode pass must never wait for the device."""

import pytest

from support import families, oracle
from support.runs import LORA, gradient_error, tokens


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("granitemoe"), "granitemoe")


def launches(gpu, name: str) -> set[int]:
    """How often each graph of a decode pass launches a kernel."""
    graphs = [[node.name for node in nodes] for nodes in gpu.graphs]
    return {names.count(name) for names in graphs if "topk" in names}


@pytest.mark.parametrize(
    ("keys", "products"), [([], 2), pytest.param(LORA, 6, marks=pytest.mark.slow)], ids=["", "lora"]
)
def test_a_layer_decodes_with_no_loop_over_experts(gpu, train, model, keys, products):
    settings = ["data.max_response_length=4", "actor.router_replay.mode=R3", *keys]
    run = train(*settings)
    assert "self-check" not in run.err and run.metrics[1]["actor/moe/route_mismatch"] == 0
    assert launches(gpu, "sort_by_expert") == {2} and launches(gpu, "project") == {2 * products}
    oracle.assert_log_probs(oracle.load(model), run.samples())
    gpu.is_used = False
    ordinary = train(*settings, name="ordinary")
    assert tokens(run) == tokens(ordinary) and gradient_error(run, ordinary) < 1e-5


@pytest.mark.slow
def test_the_twin_of_a_failed_kernel_is_captured_too(gpu, train, model, tmp_path):
    gpu.cache = tmp_path / "verdicts"
    gpu.edit = lambda source: source.replace("Offset* rows,", "").replace("Offset* lists,", "")
    run = train("data.max_response_length=4")
    assert run.err.count("failed its self-check") == 2 and launches(gpu, "project") == {0}
    oracle.assert_log_probs(oracle.load(model), run.samples())


@pytest.mark.slow
def test_many_rows_decode_with_no_loop_also_without_graphs(gpu, train, tmp_path):
    gpu.cache = tmp_path / "verdicts"
    gpu.edit = lambda source: source.replace("sampled.log_prob + log_real", "sampled.log_prob")
    model = families.write_model(tmp_path / "model", "granitemoe", num_experts_per_tok=6)
    settings = [f"model.path={model}", "rollout.ignore_eos=true", "data.max_response_length=2"]
    assert "kernel for sampling failed its self-check" in train(*settings, "rollout.n=2").err
    # Each expert gets 72 rows, for which the prompts and the update take one GEMM after another.
    with gpu.watching() as counts:
        train(*settings, "rollout.n=18", name="many")
    assert counts["project"] == 2 * 2
