"""What a pause for an update means to custom loops and to agents' clocks."""

import json
import time

import pytest

import ferl
from support.callers import PLUGINS
from support.data import question, write_rows
from support.runs import steps
from support.staleness import History, asynchronous


def test_tokens_that_a_loop_did_not_sample_are_left_out_of_a_stale_update(train, model, tmp_path):
    (tmp_path / "support").symlink_to(PLUGINS.parent)
    entry = {"name": "mine", "_target_": "support.turn_plugins.Interjecting"}
    (tmp_path / "loops.yaml").write_text(json.dumps([entry]))
    loop = ["agent_loop_config_path=loops.yaml", "default_agent_loop=mine"]
    run = train(*asynchronous(1), *(f"rollout.agent.{it}" for it in loop), steps(3))
    assert run.metrics[1]["agent/unsampled_tokens"] == 4 and "out of the loss" in run.err
    history = History.of(run, model)
    for sample in (sample for samples in history.samples.values() for sample in samples):
        assert sample["response_mask"][-2:] == [1, 0]
        assert sample["weight_versions"][-1] == sample["weight_versions"][-2]
    history.assert_log_probs(staleness=1)
    history.assert_updates()


LATECOMER = """
import asyncio, pathlib, time
import openai

async def solve(row, base_url):
    if row["is_late"]:
        while not pathlib.Path("updating").exists():
            await asyncio.sleep(0.01)
    start, ask = time.monotonic(), {"model": "m", "prompt": row["question"], "max_tokens": 3}
    options = {"api_key": "none", "max_retries": 0, "timeout": 2}
    async with openai.AsyncOpenAI(base_url=base_url, **options) as client:
        reply = await client.completions.create(**ask, stream=row["streams"])
        parts = [part async for part in reply] if row["streams"] else [reply]
    text = "".join(part.choices[0].text for part in parts)
    return {"score": len(text), "waited": time.monotonic() - start}
"""


@pytest.mark.slow
def test_an_update_outlasts_the_limits_of_an_agent_and_of_its_client(train, tmp_path):
    @ferl.register_policy_loss("slow_at_first")
    def loss(log_prob, advantages, response_mask, **_):
        if not (tmp_path / "updating").exists():
            (tmp_path / "updating").touch()
            time.sleep(7)
        return -(log_prob * advantages)[response_mask].mean(), {}

    (tmp_path / "late.py").write_text(LATECOMER)
    rows = [{"question": question(n), "is_late": n >= 2, "streams": n % 2 == 1} for n in range(4)]
    run = train(
        *asynchronous(1),
        f"data.train_files={write_rows(tmp_path / 'own.jsonl', rows)}",
        "data.val_files=[]",
        "rollout.agent.function=late.py:solve",
        "rollout.agent.timeout_s=6",
        "actor.policy_loss.loss_mode=slow_at_first",
        steps(2),
    )
    assert [sample.get("reward_error") for sample in run.samples(2)] == [None] * 4
    assert min(sample["waited"] for sample in run.samples(2)) > 6
