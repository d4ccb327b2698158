"""Episodes with tools, interactions and environments, against transformers and torch."""

import json
import re
import signal
import subprocess
import time

import pytest
from transformers import AutoModelForTokenClassification

from support import callers, oracle, tiny
from support.callers import EPISODES, PLUGINS, SUMS, THOUGHTS, TOOLS, assert_grpo_step, call
from support.data import make_row, make_rows, question, write_rows
from support.runs import DAPO, FERL, PPO, assert_same_weights

CORRIDOR = f"rollout.agent.environment={PLUGINS}:Corridor"
SEES_TURNS = [
    f"custom_reward_function.path={PLUGINS}",
    "custom_reward_function.name=score_with_turns",
]
BLOCK = re.compile(r"<tool_call>(.*?)</tool_call>")


@pytest.fixture(scope="module")
def adders(tmp_path_factory):
    return {f: callers.write_model(tmp_path_factory.mktemp(f), f, SUMS) for f in tiny.FAMILIES}


@pytest.fixture(scope="module")
def model(adders):
    return adders["qwen2"]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return callers.write_model(tmp_path_factory.mktemp("thinker"), "qwen3", THOUGHTS)


@pytest.fixture
def doubter(tmp_path):
    return callers.doubter(tmp_path)


def words(tokenizer, turn: list[int]) -> str:
    return tokenizer.decode(turn[:-1] if turn[-1] in tiny.EOS_IDS else turn)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_step_with_tools_has_the_boundaries_of_a_full_render(train, adders, family):
    model = adders[family]
    run = train(*EPISODES, *TOOLS, f"model.path={model}", "rollout.temperature=0.7")
    assert_grpo_step(run, model, temperature=0.7)
    assert run.metrics[1]["num_turns/max"] >= 6
    assert run.metrics[1]["agent/recomputed_tokens"] == 0
    assert run.metrics[1]["agent/rewritten_histories"] == 0
    assert "no episode has called" not in run.err

    # The conversation is rendered whole, with one marker in place of each of the model's turns.
    tokenizer, marker = tiny.load_tokenizer(model), "<|stop_20|>"
    tools = [{"function": {"name": name}} for name in ("add", "divide", "stall")]
    is_not_canonical = False
    for sample in run.samples():
        messages = [{"role": "user", "content": question(int(sample["gts"]))}]
        turns = oracle.turns(sample)
        for turn in turns[:-1]:
            total = sum(json.loads(BLOCK.search(words(tokenizer, turn))[1])["arguments"].values())
            messages.append({"role": "assistant", "content": marker})
            messages.append({"role": "tool", "content": f"The sum is {total}."})
        whole = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
        ours = sample["prompt_ids"][:]
        for between in oracle.runs(sample, 0):
            ours += [tokenizer.convert_tokens_to_ids(marker), tokenizer.eos_token_id, *between]
        assert ours == whole["input_ids"]
        for turn in turns[:-1]:
            is_not_canonical |= (
                tokenizer.encode(tokenizer.decode(turn), add_special_tokens=False) != turn
            )
    assert is_not_canonical, "encoding the text again would not have been noticed"


def test_a_rewards_field_named_turns_is_recorded(train, tmp_path):
    (tmp_path / "counts.py").write_text("def compute_score(**_): return {'score': 1, 'turns': 7}")
    run = train(
        *TOOLS,
        "data.max_response_length=8",
        "custom_reward_function.path=counts.py",
        "custom_reward_function.name=compute_score",
    )
    assert {(sample["turns"], sample["num_turns"]) for sample in run.samples()} == {(7, 2)}


def test_bad_calls_become_messages_and_the_episode_goes_on(train, tmp_path):
    kinds = {
        "malformed_calls": (lambda n: f'<tool_call>{{"name": "add{n}</tool_call>', "not a JSON"),
        "nameless": (lambda n: call("add", a=n).replace('"name"', '"tool"'), "`name`"),
        "unknown_tools": (lambda n: call(f"add{n}"), "no tool `add"),
        "tool_exceptions": (lambda n: call("divide", a=n, b=0), "ZeroDivisionError"),
        "tool_timeouts": (lambda n: call("stall", seconds=1000 + n), "`stall` failed"),
    }
    phrases = {spell(n): kind for kind, (spell, _) in kinds.items() for n in range(12)}
    model = callers.write_model(tmp_path / "clumsy", "qwen2", list(phrases))
    run = train(
        *TOOLS,
        f"model.path={model}",
        "data.max_response_length=1000",
        "rollout.n=8",
        "rollout.multi_turn.max_assistant_turns=3",
        "rollout.multi_turn.tool_timeout_s=2",
    )
    tokenizer, counts = tiny.load_tokenizer(model), dict.fromkeys(kinds, 0)
    for sample in run.samples():
        assert sample["score"] is not None and sample["num_turns"] <= 6
        assert [turn["text"] for turn in sample["turns"] if turn["own"]] == [
            tokenizer.decode(turn, skip_special_tokens=True) for turn in oracle.turns(sample)
        ]
        for turn, result in zip(oracle.turns(sample), oracle.runs(sample, 0), strict=False):
            kind = phrases[BLOCK.search(words(tokenizer, turn))[0]]
            assert "tool\nError: " in tokenizer.decode(result)
            assert kinds[kind][1] in tokenizer.decode(result)
            counts[kind] += 1
    assert min(counts.values()) > 0
    assert run.metrics[1]["agent/tool_calls"] == sum(counts.values())
    counts["malformed_calls"] += counts.pop("nameless")
    assert {kind: run.metrics[1][f"agent/{kind}"] for kind in counts} == counts
    assert run.err.count("the tool `divide` failed") == 1 and "turn_plugins.py" in run.err


def test_parallel_calls_are_answered_in_order_and_long_results_are_cut(train, model):
    run = train(
        *EPISODES,
        *TOOLS,
        "rollout.multi_turn.max_parallel_calls=2",
        "rollout.multi_turn.max_tool_response_length=6",
        "rollout.multi_turn.tool_response_truncate_side=left",
    )
    tokenizer, most = tiny.load_tokenizer(model), 0
    for sample in run.samples():
        for turn, results in zip(oracle.turns(sample), oracle.runs(sample, 0), strict=False):
            calls = [json.loads(block) for block in BLOCK.findall(words(tokenizer, turn))]
            sums = [f"The sum is {sum(each['arguments'].values())}." for each in calls[:2]]
            shown = re.findall(r"tool\n(.*?)<\|im_end\|>", tokenizer.decode(results))
            assert shown == [f"(truncated)...{text[-6:]}" for text in sums]
            most = max(most, len(calls))
    assert most > 2 and run.metrics[1]["agent/ignored_calls"] > 0


def test_results_that_would_fill_the_budget_are_left_out(train):
    run = train(*TOOLS, "data.max_response_length=50", "trainer.remove_clip=true", "rollout.n=8")
    assert max(len(sample["response_ids"]) for sample in run.samples()) <= 50
    masked = [sample for sample in run.samples() if 1 not in sample["response_mask"]]
    assert any(sample["response_ids"][-1] in tiny.EOS_IDS for sample in masked)
    assert len(masked) < len(run.samples())


def test_eviction_timing_and_resuming_change_nothing(train):
    common = [*TOOLS, "data.max_response_length=300", "trainer.total_training_steps=2"]
    roomy = train(*common, name="roomy")
    tight = ["rollout.gpu_memory_utilization=1e-9", "rollout.max_num_seqs=5"]
    train(*common, *tight, "trainer.total_training_steps=1", name="tight")
    evicted = train(*common, *tight, name="tight")
    assert min(evicted.series("agent/recomputed_tokens")) > 0
    assert max(roomy.series("agent/recomputed_tokens")) == 0
    assert evicted.samples(2) == roomy.samples(2)
    assert_same_weights(roomy, evicted)


@pytest.mark.parametrize(
    "method",
    [[], PPO, [*DAPO, "data.gen_batch_size=4"], ["algorithm.adv_estimator=remax"]],
    ids=["grpo", "ppo", "dapo", "remax"],
)
def test_each_algorithm_trains_with_tools(train, method):
    run = train(
        *method,
        *EPISODES,
        *TOOLS,
        "actor_rollout_ref.rollout.mode=async",
        "actor_rollout_ref.rollout.multi_turn.enable=true",
        "trainer.total_training_steps=2",
        "trainer.test_freq=2",
    )
    assert min(run.series("agent/tool_calls")) > 0 and len(run.series("agent/tool_calls")) == 2
    assert min(run.series("actor/grad_norm")) > 0
    assert run.metrics[2]["val-aux/agent/tool_calls"] >= 0 and len(run.validation(2)) == 6


def test_a_broken_tool_is_shown_when_dynamic_sampling_drops_every_group(train, tmp_path):
    phrases = [call("divide", a=a, b=0) for a in range(64)]
    model = callers.write_model(tmp_path / "divider", "qwen2", phrases)
    (tmp_path / "zero.py").write_text("def compute_score(**_):\n    return 0.0\n")
    hopeless = [
        "custom_reward_function.path=zero.py",
        "algorithm.filter_groups.enable=true",
        "algorithm.filter_groups.max_num_gen_batches=1",
    ]
    run = train(*EPISODES, *TOOLS, f"model.path={model}", *hopeless, status=1)
    assert "ZeroDivisionError" in run.err and "only 0 of the 4 groups" in run.err


def test_a_model_that_never_calls_a_tool_is_reported_once(train, thinker):
    run = train(*EPISODES, *TOOLS, f"model.path={thinker}", "trainer.total_training_steps=2")
    assert run.err.count("no episode has called a tool") == 1


def test_rows_choose_their_agent_and_their_tools(train, model, tmp_path):
    rows = make_rows(4)
    rows[1]["agent_name"] = rows[2]["agent_name"] = "tool_agent"
    rows[2]["extra_info"]["tool_selection"] = ["divide"]
    file = write_rows(tmp_path / "mixed.jsonl", rows)
    run = train(*EPISODES, TOOLS[0], f"data.train_files={file}", "data.shuffle=false")
    plain, with_all, with_one, _ = oracle.groups(run.samples())
    assert plain[0]["input"].startswith("system") and "num_turns" not in plain[0]
    assert with_all[0]["input"].startswith("add divide stall")
    assert with_one[0]["input"].startswith("divide")
    assert any("no tool `add`" in sample["output"] for sample in with_one)
    assert_grpo_step(run, model)


def test_the_limit_on_prompts_counts_the_tools(train, model, tmp_path):
    tokenizer = tiny.load_tokenizer(model)
    rows = [*make_rows(4), make_row(4, [{"role": "user", "content": question(4) * 4}])]
    longest = tokenizer.apply_chat_template(rows[-1]["prompt"], add_generation_prompt=True)
    limits = [
        f"data.train_files={write_rows(tmp_path / 'rows.jsonl', rows)}",
        "data.val_files=[]",
        f"data.max_prompt_length={len(longest['input_ids'])}",
        "data.filter_overlong_prompts=true",
    ]
    without, with_tools = train(*limits, "--dry-run"), train(*limits, *TOOLS, "--dry-run")
    assert "dropped" not in without.out + without.err
    assert "1 dropped" in with_tools.out + with_tools.err


def test_an_interaction_answers_turns_without_a_call(train, model, doubter):
    run = train(*EPISODES, *doubter, *SEES_TURNS)
    for sample in run.samples():
        assert sample["output"].count("Are you sure?") == 2
        seen = {"num_turns": 6, "turn_scores": [0.1, 0.2, 0.3], "tool_rewards": []}
        assert json.loads(sample["seen"]) == seen
    assert_grpo_step(run, model)


def test_an_interaction_works_beside_tools(train, doubter):
    run = train(*EPISODES, *doubter, *TOOLS, "rollout.multi_turn.max_user_turns=4")
    outputs = [sample["output"] for sample in run.samples()]
    assert any("Are you sure?" in text and "The sum is" in text for text in outputs)
    assert run.metrics[1]["num_turns/max"] == 10


def test_reasoning_that_the_template_drops_is_kept_by_default(train, thinker, doubter):
    run = train(*EPISODES, *doubter, f"model.path={thinker}")
    tokenizer = tiny.load_tokenizer(thinker)
    thoughtful = [
        any("<think>" in tokenizer.decode(turn) for turn in oracle.turns(sample)[:-1])
        for sample in run.samples()
    ]
    assert run.metrics[1]["agent/rewritten_histories"] == sum(thoughtful) > 0
    assert run.err.count("rewrites earlier turns") == 1
    assert not any(sample["further_sequences"] for sample in run.samples())
    assert_grpo_step(run, thinker)


def test_following_such_a_template_trains_each_turn_in_the_context_that_it_saw(
    train, thinker, doubter
):
    follow = "rollout.multi_turn.use_inference_chat_template=true"
    run = train(*EPISODES, *doubter, follow, f"model.path={thinker}")
    tokenizer = tiny.load_tokenizer(thinker)
    assert any(sample["further_sequences"] for sample in run.samples())
    for sample in run.samples():
        messages = [{"role": "user", "content": question(int(sample["gts"]))}]
        for part in oracle.sequences(sample):
            render = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            assert tokenizer.decode(part["prompt_ids"]) == tokenizer.decode(render["input_ids"])
            # A marker among the model's words is text when they are encoded again.
            if not any(marker in each["content"] for each in messages for marker in tiny.MARKERS):
                assert part["prompt_ids"] == render["input_ids"]
            for turn in oracle.runs(part, 1):
                messages.append({"role": "assistant", "content": words(tokenizer, turn)})
                messages.append({"role": "user", "content": "Are you sure?"})
    assert_grpo_step(run, thinker)


def test_ppo_credits_each_turn_of_an_environment_with_its_reward(train, model, tmp_path):
    kind, size = AutoModelForTokenClassification, tiny.VOCABULARY + len(SUMS)
    start = tiny.write_model(tmp_path / "critic", "qwen2", kind, 1, num_labels=1, vocab_size=size)
    discounts = ["algorithm.gamma=0.95", "algorithm.lam=0.8"]
    run = train(*EPISODES, *PPO, CORRIDOR, f"critic.model.path={start}", *discounts)
    for group in oracle.groups(run.samples()):
        assert len({sample["input"] for sample in group}) == 1
        for sample in group:
            assert sample["score"] == pytest.approx(sum(sample["turn_rewards"]))
            assert sample["steps"] == len(sample["turn_rewards"]) == 3
    assert len({re.search(r"Room \d+", sample["input"])[0] for sample in run.samples()}) == 4

    actor = oracle.Learner(oracle.load(model))
    critic = oracle.Learner(oracle.load(start, kind, num_labels=1))
    samples = oracle.with_gae_advantages(run.samples(), critic.model, gamma=0.95, lam=0.8)
    oracle.update_critic(critic, samples)
    critic.assert_metrics(run.metrics[1], "critic")
    oracle.update_actor(actor, samples)
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(oracle.load(run.model()))


def test_an_environment_needs_no_prompts_and_no_scorer(cli, model, tmp_path):
    file = write_rows(tmp_path / "levels.jsonl", [{"level": level} for level in range(3)])
    output = cli(
        "eval",
        f"model.path={model}",
        f"data.val_files={file}",
        CORRIDOR,
        "rollout.multi_turn.max_turn_length=5",
    )
    assert "val-aux/unknown/steps/mean@1" in output.out + output.err


def test_an_environment_that_fails_stops_the_run_with_its_traceback(train):
    run = train(CORRIDOR, "+rollout.agent.kwargs.breaks=true", status=1)
    assert "the floor gave way" in run.err and "turn_plugins.py" in run.err


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("rollout.agent.default_agent_loop=tool", "single_turn_agent, tool_agent"),
        ("data.prompt_format=raw", "only a chat template"),
        ("model.custom_chat_template='{{ messages[0].content }}'", "leaves out the results"),
    ],
)
def test_mistakes_are_found_before_the_weights_are_read(train, mistake, message):
    assert message in train(*TOOLS, mistake, "--dry-run", status=1).err


def test_tools_that_no_row_uses_are_reported(train):
    assert "default_agent_loop=tool_agent" in train(TOOLS[0], "--dry-run").err


def test_arguments_for_no_agent_are_reported(train):
    run = train("+rollout.agent.kwargs={size: 3}", "--dry-run")
    assert re.search(r"no effect.*rollout.agent.kwargs", run.out + run.err)


def test_keys_that_no_agent_reads_are_listed(train):
    single = train("rollout.multi_turn.max_turn_length=5", "--dry-run")
    assert "max_turn_length: every row" in single.out + single.err
    played = train(CORRIDOR, "--dry-run")
    assert "custom_reward_function.path: the agents give" in played.out + played.err


def test_ctrl_c_does_not_wait_for_a_step_that_is_under_way(settings, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import pathlib, time\n"
        "class Stuck:\n"
        "    def reset(self, seed, options): return 'Go.', {}\n"
        "    def step(self, action): pathlib.Path('stepping').touch(); time.sleep(1000)\n"
    )
    command = [FERL, "train", *settings(), "rollout.agent.environment=stuck.py:Stuck"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as child:
        try:
            while child.poll() is None and not (tmp_path / "stepping").exists():
                time.sleep(0.05)
            child.send_signal(signal.SIGINT)
            # The hosts share this pipe, so it closes only when they too have ended.
            _, err = child.communicate(timeout=120)
        finally:
            child.kill()
    assert child.returncode == 130 and "Traceback" not in err, err
