"""Asynchronous training on shared devices, together with ferl's other features."""

from functools import partial

import pytest

from support import async_combinations as runs
from support.staleness import asynchronous

QUICK = [runs.hybrid_with_lora_tools_and_a_filter, runs.ppo_with_a_reward_model]
SLOW = [
    runs.dpo_with_the_batch_reward_manager,
    runs.a_streaming_agent,
    runs.experts_with_the_samplers_routes,
    runs.images_in_prompts_and_from_tools,
]


@pytest.mark.parametrize(
    "check", [*QUICK, *(pytest.param(it, marks=pytest.mark.slow) for it in SLOW)]
)
def test_it_combines(train, tmp_path, check):
    check(partial(train, *asynchronous(runs.STALENESS)), tmp_path)
