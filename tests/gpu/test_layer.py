"""What one layer of a decode pass launches, and that fusing changes no result."""

import pytest

from support import oracle, tiny
from support.runs import LORA, gradient_error, tokens

PLAIN = ["rms_norm", "mm", "store_in_cache", "attend_to_split", "merge_splits", "mm"]
PLAIN += ["rms_norm", "mm", "swiglu", "mm"]
BIASES = {"attention_bias": True, "mlp_bias": True}


def layers(gpu) -> list[list[str]]:
    """Of each graph, the launches of each of its two layers, from one norm to the next but one."""
    found = []
    for nodes in gpu.graphs:
        names = [node.name for node in nodes]
        if names.count("store_in_cache") == 2:
            norms = [index for index, name in enumerate(names) if name == "rms_norm"]
            assert len(norms) == 5
            found += [names[norms[0] : norms[2]], names[norms[2] : norms[4]]]
    return found


@pytest.mark.parametrize(
    ("family", "fields", "keys", "launches"),
    [
        *((family, {}, [], 10) for family in tiny.FAMILIES),
        ("llama", BIASES, [], 10),
        # Each of the seven adapters adds its two products.
        ("qwen3", {}, LORA, 24),
    ],
    ids=[*tiny.FAMILIES, "biases", "lora"],
)
def test_a_layer_takes_few_launches_and_gives_the_results_of_the_cpus_path(
    gpu, train, models, tmp_path, family, fields, keys, launches
):
    model = tiny.write_model(tmp_path / "model", family, **fields) if fields else models[family]
    settings = [f"model.path={model}", "data.max_response_length=6", *keys]
    run = train(*settings)
    assert "warning" not in run.err
    assert {len(layer) for layer in layers(gpu)} == {launches}
    if not keys:
        assert all([name.replace("addmm", "mm") for name in it] == PLAIN for it in layers(gpu))
    oracle.assert_log_probs(oracle.load(model), run.samples())
    gpu.is_used = False
    ordinary = train(*settings, name="ordinary")
    assert tokens(run) == tokens(ordinary) and gradient_error(run, ordinary) < 1e-5
