"""Asynchronous runs that each combine several features, for either placement.

Each takes a function that trains with a staleness of 3, and a folder, which is the working one.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from support import families, oracle, rewards, routers, seeing, staleness, tiny, vision
from support.data import make_row, question, write_rows
from support.runs import KL_LOSS, LORA, SPIN, steps
from support.staleness import GATES, RATE, History

STALENESS = 3
SLOW_TOOL = [
    f"rollout.multi_turn.function_tool_path={GATES}",
    "rollout.agent.default_agent_loop=tool_agent",
    "data.max_response_length=80",
]


def hybrid_with_lora_tools_and_a_filter(train, folder: Path) -> None:
    model, start = families.write_model(folder / "model", "qwen3_5_text"), folder / "adapter"
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(oracle.load(model), config).save_pretrained(start)
    run = train(
        *LORA,
        *KL_LOSS,
        f"model.path={model}",
        f"model.lora_adapter_path={start}",
        *SLOW_TOOL,
        "algorithm.filter_groups.enable=true",
        "algorithm.filter_groups.metric=seq_reward",
        "custom_reward_function.name=constant_on_even_rows",
        steps(4),
    )

    def load(version: int):
        adapter = run.adapter(version) if version else start
        return PeftModel.from_pretrained(oracle.load(model), adapter, is_trainable=True).eval()

    def update(actor, samples, _step):
        samples, reference = oracle.with_grpo_advantages(samples), history.models[0]
        oracle.update_actor(actor, samples, weight_cap=2.0, kl_coef=0.5, reference=reference)

    history = History(run, load)
    history.assert_log_probs(STALENESS)
    history.assert_updates(update)
    rows = [row for step in history.samples for row in staleness.rows_of(run, step)]
    assert len(set(rows)) == 8 and all(row % 2 for row in rows)
    assert staleness.spans(run) > 0 and sum(run.series("agent/tool_calls")) > 0


def ppo_with_a_reward_model(train, folder: Path) -> None:
    kinds = [AutoModelForTokenClassification, AutoModelForSequenceClassification]
    model = tiny.write_model(folder / "model", "qwen2")
    critic, judge = (
        tiny.write_model(folder / str(seed), "qwen2", kind, seed=seed, num_labels=1)
        for seed, kind in enumerate(kinds, 1)
    )
    run = train(
        f"model.path={model}",
        "algorithm.adv_estimator=gae",
        f"critic.model.path={critic}",
        f"critic.optim.lr={RATE}",
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={judge}",
        steps(5),
    )
    actors = History.of(run, model)
    critics = History.of(run, critic, partial(oracle.load, kind=kinds[0], num_labels=1), "critic")
    assert actors.assert_log_probs(STALENESS) > 0

    def estimated(samples, step):
        return oracle.with_gae_advantages(samples, critics.models[step - 1], gamma=1.0, lam=1.0)

    critics.assert_updates(lambda it, *batch: oracle.update_critic(it, estimated(*batch)), "critic")
    actors.assert_updates(
        lambda it, *batch: oracle.update_actor(it, estimated(*batch), weight_cap=2.0)
    )
    classifier, tokenizer = oracle.load(judge, kinds[1]), tiny.load_tokenizer(judge)
    for sample in (sample for samples in actors.samples.values() for sample in samples):
        answer = {"role": "assistant", "content": sample["output"]}
        ids = tokenizer.apply_chat_template([*make_row(int(sample["gts"]))["prompt"], answer])
        expected = classifier(torch.tensor([ids["input_ids"]])).logits.item()
        assert sample["score"] == pytest.approx(expected, abs=1e-4)


def dpo_with_the_batch_reward_manager(train, folder: Path) -> None:
    model = tiny.write_model(folder / "model", "llama")
    run = train(
        *SPIN,
        f"model.path={model}",
        "trainer.ref_update_freq=3",
        "custom_reward_function.name=score_batch",
        "reward.reward_manager.name=batch",
        steps(5),
    )

    def update(actor, samples, step):
        reference = history.models[2 if step >= 3 else 0]
        oracle.update_dpo(actor, reference, samples, lambda margin: -logsigmoid(0.1 * margin))

    history = History.of(run, model)
    assert history.assert_log_probs(STALENESS) > 0
    history.assert_updates(update)
    for sample in (sample for samples in history.samples.values() for sample in samples):
        assert (
            sample["score"]
            == rewards.compute_score("toy", sample["output"], sample["gts"])["score"]
        )


def a_streaming_agent(train, folder: Path) -> None:
    model = tiny.write_model(folder / "model", "qwen2")
    rows = write_rows(folder / "own.jsonl", [{"question": question(i)} for i in range(16)])
    run = train(
        f"model.path={model}",
        f"data.train_files={rows}",
        "data.val_files=[]",
        "data.max_response_length=100",
        f"rollout.agent.function={GATES}:streamer",
        steps(6),
    )
    history, tokenizer = History.of(run, model), tiny.load_tokenizer(model)
    history.assert_log_probs(STALENESS)
    history.assert_updates()
    assert staleness.spans(run) > 0 and not any(run.series("reward/unscored"))
    for sample in (sample for samples in history.samples.values() for sample in samples):
        said = tokenizer.batch_decode(oracle.turns(sample), skip_special_tokens=True)
        assert sample["replies"] == said


def experts_with_the_samplers_routes(train, folder: Path) -> None:
    model = families.write_model(folder / "model", "qwen3_moe")
    run = train(f"model.path={model}", *SLOW_TOOL, "actor.router_replay.mode=R3", steps(5))

    def update(actor, samples, _step):
        for sample in samples:
            actor.routers.record_versions(sample, samplers)
        staleness.stale_update(actor, samples)

    history = History.of(run, model)
    history.assert_log_probs(STALENESS)
    samplers = {it: routers.Routers(model, replays=False) for it, model in history.models.items()}
    assert staleness.spans(run) > 0 and max(run.series("actor/moe/route_mismatch")) > 0.01
    history.assert_updates(update, learner=partial(routers.Learner, replays=True, coefficient=0))


def images_in_prompts_and_from_tools(train, folder: Path) -> None:
    rows = [seeing.Row("<image>What is this?", (picture,)) for picture in (0, 1)]
    rows += [seeing.Row("Look for <image> in the album.", (1,), "tool_agent"), seeing.Row("Hello.")]
    scene = seeing.Scene(vision.write_model(folder / "model", "qwen3_vl"), rows, folder)
    own = [it for it in scene.settings() if "batch_size" not in it and "clip_grad" not in it]
    run = train(*own, "data.max_response_length=60", "trainer.total_epochs=3", steps(6))
    config = seeing.load(scene.model).config
    prepare = partial(scene.with_inputs, config=config)
    history = History.of(run, scene.model, seeing.load, prepare=prepare)
    assert history.assert_log_probs(STALENESS) > 0
    history.assert_updates()
    staleness.assert_each_row_once_an_epoch(run, rows=4, epochs=3)
    assert any(scene.shown_by_tools(it) for samples in history.samples.values() for it in samples)
