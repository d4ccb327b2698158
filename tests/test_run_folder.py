"""What a run leaves behind, and what it prints."""

from statistics import mean

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from support import oracle, rewards, tiny
from support.data import read_lines
from support.runs import Run, assert_same_weights, read_tensors

NAMES = [
    *(f"critic/{name}/mean" for name in ("score", "rewards", "advantages", "returns")),
    *(
        f"actor/{name}"
        for name in ("pg_loss", "pg_clipfrac", "ppo_kl", "entropy", "grad_norm", "lr")
    ),
    *(f"timing_s/{name}" for name in ("step", "gen", "update_actor")),
    *(f"perf/{name}" for name in ("total_num_tokens", "time_per_step", "throughput")),
    *(f"training/{name}" for name in ("global_step", "epoch", "rollout_probs_diff_mean")),
    "response_length/clip_ratio",
    "prompt_length/max",
]


def test_metrics_have_verls_names_and_describe_the_samples(train):
    run = train(
        "trainer.total_training_steps=3", "trainer.val_before_train=true", "trainer.test_freq=2"
    )
    lines = read_lines(run.folder / "metrics.jsonl")
    assert [(line["step"], set(line)) for line in lines] == [
        (i, {"step", "data"}) for i in range(4)
    ]
    validated = [step for step, data in run.metrics.items() if "val-core/toy/acc/mean@1" in data]
    assert validated == [0, 2, 3]

    data, samples = run.metrics[3], run.samples(3)
    assert set(NAMES) <= set(data)
    assert data["critic/score/mean"] == pytest.approx(mean(s["score"] for s in samples))
    lengths = [len(sample["response_ids"]) for sample in samples]
    assert data["response_length/mean"] == pytest.approx(mean(lengths))
    assert data["timing_s/step"] >= data["timing_s/gen"] + data["timing_s/update_actor"]
    assert data["training/rollout_probs_diff_mean"] < 1e-4


def test_rollout_lines(train, model):
    samples, tokenizer = train().samples(), tiny.load_tokenizer(model)
    assert [len(group) for group in oracle.groups(samples)] == [4] * 4
    for sample in samples:
        assert sample["step"] == 1
        assert sample["input"] == tokenizer.decode(sample["prompt_ids"], skip_special_tokens=True)
        assert sample["output"] == tokenizer.decode(
            sample["response_ids"], skip_special_tokens=True
        )
        assert sample["response_mask"] == [1] * len(sample["response_ids"])
        fields = rewards.compute_score("toy", sample["output"], sample["gts"])
        assert {name: sample[name] for name in fields} == pytest.approx(fields)


def test_the_saved_settings_repeat_the_run(train, cli, tmp_path):
    run = train("actor_rollout_ref.rollout.temperature=0.7")
    saved = run.folder.rename(tmp_path / "first") / "settings.yaml"
    assert yaml.safe_load(saved.read_text())["data"]["max_response_length"] == 12
    cli("train", saved)
    assert_same_weights(run, Run("", "", saved.parent))


def test_output_that_is_not_a_terminal_is_plain(train, model):
    run = train("trainer.total_training_steps=2", "trainer.n_gpus_per_node=8")
    assert len(run.out.splitlines()) == 2
    assert not {"\x1b", "\r"} & set(run.out + run.err)
    assert str(model) in run.err
    assert "n_gpus_per_node" in run.err


@pytest.mark.parametrize(
    ("overrides", "saved"),
    [
        ([], [5]),
        (["trainer.save_last=false"], []),
        (["trainer.save_freq=2"], [2, 4, 5]),
        (["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=2"], [4, 5]),
        # The weights of the last step have not gone on to give a finite step.
        (["trainer.save_freq=2", "trainer.max_actor_ckpt_to_keep=1"], [4, 5]),
    ],
)
def test_which_steps_are_saved(train, overrides, saved):
    assert train("trainer.total_training_steps=5", *overrides).saved_steps() == saved


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_checkpoint_is_a_whole_model_in_f32(train, models, family):
    saved = train(f"model.path={models[family]}", "rollout.dtype=bfloat16").model()
    tensors = read_tensors(saved)
    assert tensors.keys() == read_tensors(models[family]).keys()
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}
    assert not tensors["model.norm.weight"].equal(tensors["model.norm.weight"].bfloat16().float())

    model = oracle.load(saved)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "qwen2")
    assert set(model.generation_config.eos_token_id) >= set(tiny.EOS_IDS[1:])
    original = tiny.load_tokenizer(models[family])
    assert tiny.load_tokenizer(saved).chat_template == original.chat_template


def test_a_tied_checkpoint_trains_on_and_stays_tied(train):
    start = train(name="first").model()
    run = train(f"model.path={start}")
    oracle.assert_log_probs(oracle.load(start), run.samples())
    assert "lm_head.weight" not in read_tensors(run.model())


def test_a_tied_model_stays_tied_through_an_export(train, cli, tmp_path):
    first, exported = train(name="first"), tmp_path / "exported"
    cli("export", first.folder, "--output", exported)
    run = train(f"model.path={exported}")
    oracle.assert_log_probs(oracle.load(first.model()), run.samples())
    for folder in (exported, run.model()):
        model = oracle.load(folder)
        assert "lm_head.weight" not in read_tensors(folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_export_casts_to_bfloat16(train, cli, tmp_path):
    run, output = train(), tmp_path / "exported"
    cli("export", run.checkpoint(), "--output", output, "--dtype", "bfloat16")
    expected = {name: tensor.bfloat16() for name, tensor in read_tensors(run.model()).items()}
    torch.testing.assert_close(read_tensors(output), expected, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(output, dtype="auto").dtype == torch.bfloat16
