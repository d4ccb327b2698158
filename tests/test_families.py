"""A GRPO step of each model in `support.families`, redone in transformers."""

import pytest

from support import families
from support.callers import EPISODES, TOOLS, assert_grpo_step
from support.runs import read_tensors

NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if name in families.SLOW else [])
    for name in families.CONFIGS
]


@pytest.mark.parametrize("name", NAMES)
def test_a_step_with_shared_prefixes_ragged_lengths_and_tool_turns(train, tmp_path, name):
    model = families.write_model(tmp_path / "model", name)
    run = train(*EPISODES, *TOOLS, f"model.path={model}", "data.max_response_length=120")
    assert len({len(sample["response_ids"]) for sample in run.samples()}) > 4
    assert_grpo_step(run, model)
    assert read_tensors(run.model()).keys() == read_tensors(model).keys()
