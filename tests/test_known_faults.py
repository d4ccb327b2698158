"""Faults that users of other frameworks have reported, each on the input that shows it.

docs/faults.md lists them all, with the tests that are in other files.
"""

import json
import shutil
from itertools import pairwise

import pytest
import torch

import ferl
from support import callers, oracle, tiny
from support.callers import TOOLS, call
from support.data import make_row, make_rows, write_rows
from support.runs import DAPO, LORA, read_tensors

CORRECTED = ["algorithm.rollout_correction.rollout_is=token", "actor.optim.lr=0"]


def test_dapos_loss_is_not_divided_again_by_the_number_of_passes(train, model):
    whole, split = (
        train(
            *DAPO,
            "reward_model.overlong_buffer.enable=false",
            f"actor.ppo_micro_batch_size_per_gpu={rows}",
            name=f"rows-{rows}",
        )
        for rows in (16, 4)
    )
    assert split.samples() == whole.samples()
    actor = oracle.Learner(oracle.load(model))
    oracle.update_actor(actor, oracle.with_grpo_advantages(whole.samples()))
    for name in ("pg_loss", "grad_norm"):
        logged = whole.metrics[1][f"actor/{name}"]
        assert split.metrics[1][f"actor/{name}"] == pytest.approx(logged, rel=1e-5)
        assert actor.history[name] == pytest.approx([logged], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(("temperature", "divisor"), [(0.5, 0.5), (0, 1)])
def test_current_old_and_reference_log_probs_use_the_sampling_temperature(
    train, model, temperature, divisor
):
    seen = []

    @ferl.register_policy_loss("spy")
    def spy(old_log_prob, log_prob, response_mask):
        seen.extend(each.detach()[response_mask] for each in (old_log_prob, log_prob))
        return log_prob[response_mask].mean(), {}

    run = train(
        f"rollout.temperature={temperature}",
        "actor.policy_loss.loss_mode=spy",
        "actor.optim.lr=0",
        # With two updates, the old log-probs get a pass of their own.
        "actor.ppo_epochs=2",
        "actor.use_kl_loss=true",
        "actor.kl_loss_type=abs",
    )
    by_hand = oracle.load(model)
    expected = torch.cat([oracle.log_probs(by_hand, s, divisor).detach() for s in run.samples()])
    assert len(seen) == 4 and {"timing_s/old_log_prob", "timing_s/ref"} <= set(run.metrics[1])
    for actual in seen:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert run.metrics[1]["actor/kl_loss"] < 1e-5


@pytest.mark.parametrize("cut", [[], ["rollout.top_k=5"], ["rollout.top_p=0.7"]], ids=str)
def test_importance_weights_are_1_before_any_update(train, cut):
    metrics = train(*CORRECTED, "rollout.temperature=0.6", *cut).metrics[1]
    for extreme in ("min", "max"):
        assert metrics[f"rollout_corr/rollout_is_{extreme}"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("is_packed", [True, False])
def test_an_on_policy_step_clips_nothing_whatever_a_rows_neighbours(train, model, is_packed):
    run = train(
        # Correction reads the old log-probs, so they get a pass of their own.
        "algorithm.rollout_correction.rollout_is=token",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
        "actor.ppo_micro_batch_size_per_gpu=4",
        f"model.use_remove_padding={is_packed}",
        "actor.clip_ratio=1e-5",
    )
    assert "timing_s/old_log_prob" in run.metrics[1]
    assert run.metrics[1]["actor/pg_clipfrac"] == 0
    assert run.metrics[1]["actor/ppo_kl"] == pytest.approx(0, abs=1e-6)

    rows = [(sample["prompt_ids"], sample["response_ids"]) for sample in run.samples()]
    together = ferl.log_probs(str(model), *zip(*rows, strict=True))
    for (prompt, response), among_others in list(zip(rows, together, strict=True))[::5]:
        [alone] = ferl.log_probs(str(model), [prompt], [response])
        assert list(alone) == pytest.approx(list(among_others), abs=1e-5)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("adapter", [[], LORA], ids=["full", "lora"])
def test_a_prompt_that_is_drawn_again_meets_the_updated_weights(
    train, cli, model, tmp_path, adapter, mode
):
    run = train(
        *adapter,
        f"rollout.mode={mode}",
        f"data.train_files={write_rows(tmp_path / 'one.jsonl', make_rows(1))}",
        "data.train_batch_size=1",
        "actor.ppo_mini_batch_size=1",
        "actor.optim.lr=3e-2",
        "trainer.total_training_steps=2",
        "trainer.save_freq=1",
    )
    cli("export", run.checkpoint(1), "--output", tmp_path / "updated")
    oracle.assert_log_probs(oracle.load(tmp_path / "updated"), run.samples(2))
    with pytest.raises(AssertionError, match="not close"):
        oracle.assert_log_probs(oracle.load(model), run.samples(2), atol=0.1)


def test_sampled_ids_are_not_merged_when_a_later_turn_follows(train, tmp_path):
    adding = call("add", a=1, b=2)
    folder = callers.write_model(tmp_path / "speller", "qwen3", ["ab", adding])
    tokenizer = tiny.load_tokenizer(folder)
    script = [tokenizer.encode(text)[0] for text in ["\n", "a", "b", adding, "<|im_end|>"]]
    tiny.write_script(folder, dict(pairwise(script)))
    run = train(*TOOLS, f"model.path={folder}", *callers.EPISODES, "rollout.multi_turn.max_turns=2")

    said = script[1:]
    assert tokenizer.encode(tokenizer.decode(said)) == [*tokenizer.encode("ab"), *said[2:]] != said
    between = tokenizer.encode(
        "\n<|im_start|>tool\nThe sum is 3.<|im_end|>\n<|im_start|>assistant\n"
    )
    for sample in run.samples():
        assert sample["response_ids"] == said + between + said
        assert sample["response_mask"] == [1] * len(said) + [0] * len(between) + [1] * len(said)


@pytest.mark.parametrize("pad_is_eos", [True, False])
def test_a_token_with_the_pad_id_is_attended_and_trained_on(train, model, tmp_path, pad_is_eos):
    prompt = [{"role": "user", "content": "What?".join(tiny.ENDINGS)}]
    rows = write_rows(tmp_path / "rows.jsonl", [make_row(index, prompt) for index in range(4)])

    def candidates(run) -> list[int]:
        responses = [sample["response_ids"] for sample in run.samples()]
        if pad_is_eos:
            return [ids[-1] for ids in responses if ids[-1] in tiny.EOS_IDS]
        return [token for ids in responses for token in ids[:-1]]

    # A first run shows which ids are drawn.
    pad = candidates(train(f"data.train_files={rows}", name="first"))[0]
    padded = shutil.copytree(model, tmp_path / "padded")
    for name, field in [
        ("config.json", {"pad_token_id": pad}),
        ("generation_config.json", {"pad_token_id": pad}),
        (
            "tokenizer_config.json",
            {"pad_token": tiny.load_tokenizer(model).convert_ids_to_tokens(pad)},
        ),
    ]:
        (padded / name).write_text(json.dumps(json.loads((model / name).read_text()) | field))
    run = train(f"data.train_files={rows}", f"model.path={padded}")
    assert pad in candidates(run)
    assert not pad_is_eos or pad in run.samples()[0]["prompt_ids"]

    # This model knows of no pad id, and learns from every token.
    actor = oracle.Learner(oracle.load(model))
    oracle.assert_log_probs(actor.model, run.samples())
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()))
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(oracle.load(run.model()))


def test_a_wholly_masked_batch_moves_no_weight_and_says_so(train, model):
    run = train(
        "rollout.ignore_eos=true", "trainer.remove_clip=true", "actor.optim.weight_decay=0.5"
    )
    assert not any(1 in sample["response_mask"] for sample in run.samples())
    assert "no token to train on, so it was skipped" in run.err
    assert None not in run.metrics[1].values()
    torch.testing.assert_close(read_tensors(run.model()), read_tensors(model), rtol=0, atol=0)
