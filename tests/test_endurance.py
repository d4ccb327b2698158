"""A long run of episodes keeps nothing of the steps behind it, and runs ahead of none."""

import time
from collections import Counter

import pytest

import ferl
from support import callers, heap
from support.data import make_rows, read_lines, write_rows

STEPS, PROMPTS, SAMPLES = 1000, 2, 4
# Counted for a few steps in a row, of which the least shows what is not merely under way.
EARLY, LATE = range(200, 210), range(STEPS - 10, STEPS)
# A step's rows are 1.6 MB. To keep 1 kB of each step, or one object, would exceed these.
ALLOWED_GROWTH = {"bytes": 750_000, "objects": 750, "threads": 0, "files": 0}

PLUGINS = """
import json, zlib
from pathlib import Path
from verl.tools.function_tool import function_tool
from heap import holdings

def report(process):
    if Path("moment").exists():
        with open("holdings.jsonl", "a") as log:
            print(json.dumps([process, Path("moment").read_text(), holdings()]), file=log)

@function_tool
async def add(a: int, b: int) -> str:
    '''Adds two numbers.

    Args:
        a: The first.
        b: The second.
    '''
    report("tools")
    return str(a + b)

def compute_score(solution_str, **_):
    report("reward")
    with open("scored", "ab") as tally:
        tally.write(b".")
    return zlib.crc32(solution_str.encode()) % 1000 / 1000
"""


@pytest.mark.slow
@pytest.mark.skipif(heap.mallinfo is None, reason="the C library does not count its heap")
def test_memory_levels_off_and_no_work_queues_up_behind_a_slow_trainer(train, tmp_path):
    (tmp_path / "heap.py").symlink_to(heap.__file__)
    (tmp_path / "plugins.py").write_text(PLUGINS)
    rows = [row | {"extra_info": {"bulk": "x" * 200_000}} for row in make_rows(64)]
    counted, ahead, step = [], Counter(), 0

    @ferl.register_adv_est("slow")
    def slow_estimator(token_level_rewards, response_mask):
        """It runs in the driver, once a step."""
        nonlocal step
        step += 1
        (tmp_path / "moment").unlink(missing_ok=True)
        for moment, steps in [("early", EARLY), ("late", LATE)]:
            if step in steps:
                time.sleep(0.2)
                counted.append(["driver", moment, heap.holdings()])
                (tmp_path / "moment").write_text(moment)
        ahead[(tmp_path / "scored").stat().st_size - step * PROMPTS * SAMPLES] += 1
        advantages = (token_level_rewards.sum(-1, keepdim=True) - 0.5) * response_mask
        return advantages, advantages

    run = train(
        f"model.path={callers.write_model(tmp_path / 'model', 'qwen2', callers.SUMS)}",
        f"data.train_files={write_rows(tmp_path / 'rows.jsonl', rows)}",
        "custom_reward_function.path=plugins.py",
        "reward.num_workers=1",
        "rollout.multi_turn.function_tool_path=plugins.py",
        "rollout.agent.default_agent_loop=tool_agent",
        "rollout.agent.num_workers=1",
        "algorithm.adv_estimator=slow",
        f"data.train_batch_size={PROMPTS}",
        f"actor.ppo_mini_batch_size={PROMPTS}",
        f"rollout.n={SAMPLES}",
        "data.max_response_length=60",
        "actor.optim.lr=1e-6",
        "trainer.num_threads=1",
        "trainer.rollout_data_dir=null",
        f"trainer.total_epochs={STEPS}",
        f"trainer.total_training_steps={STEPS}",
    )
    assert sum(run.series("agent/tool_calls")) > STEPS
    assert ahead == {0: STEPS}

    counted += read_lines(tmp_path / "holdings.jsonl")
    for process in ("driver", "tools", "reward"):
        for kind, allowed in ALLOWED_GROWTH.items():
            early, late = (
                min(held[kind] for *whose, held in counted if whose == [process, moment])
                for moment in ("early", "late")
            )
            assert late - early <= allowed, f"{process}: {kind} went from {early} to {late}"
