"""Which tokens are drawn, and where a response ends."""

import json

import pytest
import torch

from support import oracle, tiny
from support.data import make_rows, write_rows


def responses(run):
    return [sample["response_ids"] for sample in run.samples()]


def test_every_declared_eos_id_ends_a_response(train):
    run = train("rollout.n=128", "rollout.temperature=5", "data.max_response_length=30")
    for ids in responses(run):
        assert not set(ids[:-1]) & set(tiny.EOS_IDS)
        assert ids[-1] in tiny.EOS_IDS or len(ids) == 30
    assert {ids[-1] for ids in responses(run)} >= set(tiny.EOS_IDS)


def test_ignore_eos_goes_on_to_the_limit(train):
    run = train("rollout.ignore_eos=true")
    assert {len(ids) for ids in responses(run)} == {12}
    assert any(set(ids[:-1]) & set(tiny.EOS_IDS) for ids in responses(run))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_validation_equals_transformers(train, models, family):
    run = train(
        f"model.path={models[family]}", "trainer.val_before_train=true", "trainer.val_only=true"
    )
    model = oracle.load(models[family])
    assert len(run.validation()) == 6
    for sample in run.validation():
        prompt = torch.tensor([sample["prompt_ids"]])
        ids = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=12,
            eos_token_id=list(tiny.EOS_IDS),
            pad_token_id=0,
            suppress_tokens=tiny.PADDING_IDS,
        )
        assert sample["response_ids"] == ids[0, prompt.shape[1] :].tolist()


def without_padding(distribution):
    return distribution[..., : tiny.VOCABULARY].log_softmax(-1)


@torch.no_grad()
def likelier_tokens(model, samples, temperature):
    """For each sampled token, the number and the total probability of those above it."""
    counts, masses = [], []
    for sample in samples:
        distribution = without_padding(oracle.distributions(model, sample, temperature))
        above = distribution > oracle.chosen(distribution, sample)[:, None] + 1e-5
        counts.append(above.sum(-1))
        masses.append((distribution.exp() * above).sum(-1))
    return torch.cat(counts), torch.cat(masses)


def test_top_k_draws_from_exactly_the_k_likeliest(train, model):
    run = train("rollout.top_k=5", "rollout.temperature=0.7", "rollout.n=8")
    expected = oracle.load(model)
    counts, _ = likelier_tokens(expected, run.samples(), 0.7)
    assert set(counts.tolist()) == set(range(5))
    oracle.assert_log_probs(expected, run.samples(), 0.7)


def test_top_p_draws_from_the_whole_nucleus_and_no_further(train, model):
    run = train("rollout.top_p=0.6", "rollout.temperature=0.7", "rollout.n=8")
    expected = oracle.load(model)
    _, masses = likelier_tokens(expected, run.samples(), 0.7)
    assert 0.55 < masses.max() < 0.6 + 1e-4
    oracle.assert_log_probs(expected, run.samples(), 0.7)


def test_tokens_follow_the_models_distribution(train, model, tmp_path):
    draws = 2000
    run = train(
        f"data.train_files={write_rows(tmp_path / 'one.jsonl', make_rows(1))}",
        "data.train_batch_size=1",
        "actor.ppo_mini_batch_size=1",
        "data.max_response_length=1",
        f"rollout.n={draws}",
        "rollout.temperature=0.5",
    )
    distribution = oracle.distributions(oracle.load(model), run.samples()[0], 0.5)[0]
    expected = without_padding(distribution).exp() * draws
    counts = torch.tensor(responses(run))[:, 0].bincount(minlength=len(expected))
    assert ((counts - expected).abs() < 5 * expected.sqrt() + 3).all()


@pytest.mark.parametrize("gap", [None, 300], ids=["after the tokens", "among the tokens"])
def test_padding_ids_are_never_drawn(train, tmp_path, gap):
    # Most of this model's probability is on ids that have no token.
    model = tiny.write_model(tmp_path / "padded", "qwen3", vocab_size=2000)
    file = json.loads((model / "tokenizer.json").read_text())
    ids = file["model"]["vocab"]
    ids.update({piece: 1999 for piece, id in ids.items() if id == gap})
    (model / "tokenizer.json").write_text(json.dumps(file))

    run = train(
        f"model.path={model}",
        "trainer.val_before_train=true",
        "rollout.n=16",
        "rollout.ignore_eos=true",
        "data.max_response_length=40",
    )
    drawn = {id for sample in run.samples() + run.validation() for id in sample["response_ids"]}
    assert drawn <= set(ids.values()) and max(drawn) == max(ids.values())
    oracle.assert_log_probs(oracle.load(model), run.samples()[::8])


def test_the_seed_decides_the_samples_and_the_batch_size_does_not(train):
    first = responses(train(name="first"))
    assert len(set(map(tuple, first))) > 12
    assert responses(train("rollout.max_num_seqs=3", name="narrow")) == first
    assert responses(train("rollout.seed=43", name="other")) != first


def test_a_small_cache_and_short_prefills_give_the_same_bits(train):
    common = ["data.max_response_length=100", "rollout.ignore_eos=true"]
    roomy = train(*common, name="roomy")
    least_pool = ["rollout.gpu_memory_utilization=1e-9"]
    tight = train(*common, *least_pool, "rollout.max_num_batched_tokens=7")
    assert "the KV cache holds 1 sequence" in tight.err
    assert tight.samples() == roomy.samples()
