"""A long prompt is computed once for its whole group."""

import json

import pytest

from support import tiny
from support.data import write_rows
from support.runs import KL_LOSS


@pytest.mark.parametrize(
    ("prompt", "keys"),
    [
        (8300, []),
        (2000, ["actor.ppo_micro_batch_size_per_gpu=2"]),
        (2000, ["actor.use_dynamic_bsz=true", "actor.ppo_max_token_len_per_gpu=2010"]),
    ],
)
def test_scoring_and_the_update_compute_the_prompt_once(train, tmp_path, prompt, keys):
    narrow = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny.write_model(tmp_path / "model", "qwen2", **narrow)
    row = {"prompt": "~" * prompt, "data_source": "toy", "answer": "1"}
    run = train(
        *KL_LOSS,
        *keys,
        f"model.path={model}",
        f"data.train_files={write_rows(tmp_path / 'long.jsonl', [row])}",
        "data.max_prompt_length=9000",
        "data.max_response_length=4",
        "data.train_batch_size=1",
        "actor.ppo_mini_batch_size=1",
        "rollout.n=8",
        "rollout.ignore_eos=true",
        "trainer.profile=true",
    )
    assert len(run.samples()[0]["prompt_ids"]) >= prompt
    assert ("micro-batch of the actor may be larger" in run.err) == bool(keys)
    events = json.loads((run.folder / "profile" / "1" / "driver.json").read_text())
    phases = {event["name"]: event["args"] for event in events if "args" in event}
    for phase in ["ref", "update_actor"]:
        # Each pass calls it once for each layer.
        assert phases[phase]["attention"]["calls"] == tiny.SHAPE["num_hidden_layers"]
