"""Sampler and learner compute what transformers computes."""

import pytest
from transformers import AutoConfig

import ferl
from support import oracle, tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def learner_log_probs(model, samples, temperature):
    prompts = [sample["prompt_ids"] for sample in samples]
    responses = [sample["response_ids"] for sample in samples]
    return ferl.log_probs(str(model), prompts, responses, temperature=temperature)


def assert_both_agree(model, samples, temperature):
    expected = oracle.load(model)
    oracle.assert_log_probs(expected, samples, temperature)
    oracle.assert_log_probs(
        expected, samples, temperature, actual=learner_log_probs(model, samples, temperature)
    )


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family(train, models, family, temperature):
    run = train(
        f"model.path={models[family]}",
        f"rollout.temperature={temperature}",
        "data.max_response_length=40",
    )
    assert_both_agree(models[family], run.samples(), temperature)


@pytest.mark.slow
def test_a_real_model_from_the_hub(train):
    run = train(
        f"model.path={SMOLLM2}",
        "data.train_batch_size=1",
        "actor.ppo_mini_batch_size=1",
        "rollout.n=2",
        "rollout.temperature=0.8",
        "trainer.save_last=false",
    )
    assert_both_agree(SMOLLM2, run.samples(), 0.8)


def test_long_responses_while_the_batch_is_refilled(train, model):
    run = train("data.max_response_length=150", "rollout.ignore_eos=true", "rollout.max_num_seqs=6")
    assert_both_agree(model, run.samples(), 1.0)


def test_the_sampler_follows_the_updated_weights(train):
    run = train("trainer.total_training_steps=2", "trainer.save_freq=1", "actor.optim.lr=1e-2")
    oracle.assert_log_probs(oracle.load(run.model(1)), run.samples(2))


def test_yarn_through_override_config(train, model):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    run = train(
        *(f"+model.override_config.rope_scaling.{key}={value}" for key, value in yarn.items()),
        "trainer.total_training_steps=2",
        "trainer.save_freq=1",
    )
    config = AutoConfig.from_pretrained(model)
    config.rope_parameters |= yarn
    oracle.assert_log_probs(oracle.load(model, config=config), run.samples(1))
    # The checkpoint carries the override with it.
    oracle.assert_log_probs(oracle.load(run.model(1)), run.samples(2))


def test_bfloat16_trains_and_stays_close(train, model):
    run = train("rollout.dtype=bfloat16")
    actor = oracle.Learner(oracle.load(model))
    oracle.assert_log_probs(actor.model, run.samples(), atol=0.2)
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()))
    (norm,) = actor.history["grad_norm"]
    assert run.metrics[1]["actor/grad_norm"] == pytest.approx(norm, rel=0.05)
