"""Mixtures of experts, beyond the step that test_families.py redoes."""

import pytest

from support import families, tiny
from support.runs import assert_same_weights


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("granitemoe"), "granitemoe")


def test_recomputation_chooses_the_same_routes_even_in_bfloat16(train):
    saved, recomputed = (
        train("rollout.dtype=bfloat16", f"model.enable_gradient_checkpointing={on}", name=str(on))
        for on in (False, True)
    )
    assert saved.metrics[1]["actor/grad_norm"] > 0
    assert_same_weights(saved, recomputed)


@pytest.mark.parametrize("fields", [{"num_experts_per_tok": 9}, {"logits_scaling": 0}], ids=str)
def test_an_impossible_config_is_refused_by_name(train, model, tmp_path, fields):
    wrong = tiny.without_weights(model, tmp_path / "wrong", **fields)
    assert f"`{next(iter(fields))}` is" in train(f"model.path={wrong}", status=1).err
