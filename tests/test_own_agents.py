"""Agents that run their own loop: verl's `AgentLoopBase`, and functions on the `openai` client."""

import json
import socket

import pytest

from support import callers, oracle, tiny
from support.callers import EPISODES, PLUGINS, SUMS, assert_grpo_step
from support.data import question, read_lines, write_rows
from support.runs import assert_same_weights

# Each host takes seconds to import transformers or openai. crates/rollout tests several.
ONE_HOST = "rollout.agent.num_workers=1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = callers.write_model(tmp_path_factory.mktemp("adder"), "qwen2", SUMS)
    (folder / "chat_template.jinja").write_text(callers.SHOWS_CALLS)
    return folder


@pytest.fixture
def loop(train, tmp_path):
    def run(name, *settings):
        (tmp_path / "support").symlink_to(PLUGINS.parent)
        entry = {"name": "mine", "_target_": f"support.turn_plugins.{name}"}
        (tmp_path / "loops.yaml").write_text(json.dumps([entry]))
        agent = ["agent_loop_config_path=loops.yaml", "default_agent_loop=mine"]
        chosen = (f"rollout.agent.{setting}" for setting in agent)
        return train(*EPISODES, ONE_HOST, *chosen, *settings)

    return run


@pytest.fixture
def function(train, tmp_path):
    file = write_rows(tmp_path / "own.jsonl", [{"question": question(index)} for index in range(4)])

    def run(agent, *settings, **options):
        chosen = f"rollout.agent.function={PLUGINS}:{agent}"
        data = [f"data.train_files={file}", "data.val_files=[]"]
        return train(*EPISODES, ONE_HOST, *data, chosen, *settings, **options)

    return run


def test_a_custom_loop_is_trained_on_what_it_returns(loop, model):
    run = loop("TwoTurns")
    assert_grpo_step(run, model)
    metrics = run.metrics[1]
    assert metrics["num_turns/mean"] == 4
    assert metrics["agent/recomputed_tokens"] == metrics["agent/unsampled_tokens"] == 0


def test_a_loop_that_changes_the_sampled_ids_is_told_so(loop, model):
    run = loop("Reversing")
    assert run.metrics[1]["agent/unsampled_tokens"] > 0 and "did not sample" in run.err
    actor = oracle.Learner(oracle.load(model))
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()))
    actor.assert_metrics(run.metrics[1])
    assert run.metrics[1]["training/rollout_probs_diff_max"] < 1e-4


def test_a_loops_turn_ends_with_the_token_that_completes_a_stop_string(loop, model):
    run, tokenizer = loop("Stopping"), tiny.load_tokenizer(model)
    stop = "</tool_call><"  # It lies across two tokens.
    turns = [turn for sample in run.samples() for turn in oracle.turns(sample)]
    assert not any(stop in tokenizer.decode(turn[:-1]) for turn in turns)
    unfinished = [turn for turn in turns if turn[-1] not in tiny.EOS_IDS]
    assert unfinished and all(stop in tokenizer.decode(turn) for turn in unfinished)
    assert_grpo_step(run, model)


def test_a_loop_that_no_row_uses_is_reported(loop):
    run = loop("TwoTurns", "rollout.agent.default_agent_loop=single_turn_agent", "--dry-run")
    assert "uses an agent of yours (mine)" in run.err


@pytest.mark.parametrize("stream", [False, True])
def test_an_existing_agents_calls_are_joined_into_one_sequence(function, model, tmp_path, stream):
    options = f"+rollout.agent.kwargs={{log: usage.jsonl, stream: {stream}}}"
    run = function("tool_user", options, "rollout.temperature=0.7")
    # The agent asked for a temperature of 0.
    assert_grpo_step(run, model, temperature=0.7)
    assert len(read_lines(tmp_path / "usage.jsonl")) == 16
    assert run.metrics[1]["agent/recomputed_tokens"] == 0
    for sample in run.samples():
        usage = [call for call in json.loads(sample["usage"]) if call[1]]
        assert [len(turn) for turn in oracle.turns(sample)] == [used for _, used in usage]
        assert len(sample["prompt_ids"] + sample["response_ids"]) == sum(usage[-1])
        assert not sample["further_sequences"]


def test_calls_that_do_not_extend_one_another_share_the_reward(function, model):
    run, again = function("committee"), function("committee", name="again")
    assert_grpo_step(run, model)
    tokenizer = tiny.load_tokenizer(model)
    for sample in run.samples():
        first, second, verdict = oracle.sequences(sample)
        assert first["prompt_ids"] == second["prompt_ids"]
        assert len(verdict["response_ids"]) == sample["used"]
        said = tokenizer.decode(verdict["response_ids"], skip_special_tokens=True)
        assert said.startswith(sample["verdict"])
    assert again.samples() == run.samples()
    assert_same_weights(run, again)


def test_the_conversation_that_ends_the_episode_comes_last(function, model):
    run = function("delegator")
    for sample in run.samples():
        aside, main = oracle.sequences(sample)
        assert [len(oracle.runs(part, 1)) for part in (aside, main)] == [1, 2]
        assert sample["output"].endswith(sample["final"]) and "advice" not in sample["input"]
    assert_grpo_step(run, model)


def test_an_agent_reaches_the_policy_where_a_proxy_is_set(function, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "localhost")
        run = function("delegator")
    assert run.metrics[1]["reward/unscored"] == 0


def test_an_agent_that_has_used_its_budget_gets_empty_replies(function):
    run = function("talker", "data.max_response_length=100")
    assert {sample["reason"] for sample in run.samples()} == {"length"}
    assert (
        50 < run.metrics[1]["response_length/min"] <= run.metrics[1]["response_length/max"] <= 100
    )


@pytest.mark.parametrize(
    ("agent", "setting", "message"),
    [
        ("silent", "rollout.n=2", "nothing of the model's"),
        ("talker", "data.max_prompt_length=5", "raise data.max_prompt_length"),
    ],
)
def test_episodes_that_cannot_be_trained_on_stop_the_run(function, agent, setting, message):
    assert message in function(agent, setting, status=1).err
