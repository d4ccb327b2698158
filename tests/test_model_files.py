"""What a model's and an adapter's files say is computed as transformers and PEFT do, or refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification

import ferl
from support import oracle, tiny
from support.data import make_row
from support.runs import KL_LOSS, LORA, steps

SAMPLE = {"prompt_ids": list(range(40, 70)), "response_ids": list(range(100, 130))}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
WITH_YARN = [f"+model.override_config.rope_scaling.{key}={value}" for key, value in YARN.items()]


def edit(file: Path, **fields) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def log_probs(folder: Path) -> list[list[float]]:
    return ferl.log_probs(str(folder), [SAMPLE["prompt_ids"]], [SAMPLE["response_ids"]])


def assert_computes(folder: Path, expected) -> None:
    oracle.assert_log_probs(expected, [SAMPLE], actual=log_probs(folder))


def write_adapter(base, folder: Path, **options) -> Path:
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": ["q_proj", "up_proj"]} | options
    adapted = get_peft_model(base, LoraConfig(**options))
    with torch.no_grad():
        for weight in adapted.parameters():
            weight += weight.requires_grad * 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return folder


@pytest.fixture
def base(model, tmp_path) -> Path:
    """A copy of the tests' model, to change."""
    return shutil.copytree(model, tmp_path / "base")


@pytest.fixture
def adapter(base, tmp_path) -> Path:
    return write_adapter(oracle.load(base), tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "gaussian", "lora_dropout": 0.05, "task_type": "CAUSAL_LM"},
        {"init_lora_weights": "orthogonal"},
        {"target_modules": "all-linear", "exclude_modules": ["k_proj"]},
        {"target_modules": r".*\.1\..*_proj", "exclude_modules": ".*mlp.*"},
        {"rank_pattern": {"1.mlp.up_proj": 6}, "alpha_pattern": {"q_proj": 3}},
    ],
    ids=str,
)
def test_an_adapter_is_applied_as_peft_applies_it(model, tmp_path, options):
    adapter = write_adapter(oracle.load(model), tmp_path / "adapter", **options)
    assert_computes(adapter, PeftModel.from_pretrained(oracle.load(model), adapter).eval())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("init_lora_weights", way) for way in ["pissa", "pissa_niter_4", "olora", "loftq"]),
        ("use_rslora", True),
        ("use_qalora", True),
        ("layers_to_transform", 0),
        ("modules_to_save", ["embed_tokens"]),
        ("trainable_token_indices", [3]),
        ("target_parameters", ["input_layernorm.weight"]),
        ("task_type", "SEQ_2_SEQ_LM"),
        ("added_by_a_later_peft", 0.5),
    ],
)
def test_an_adapter_that_ferl_would_misread_is_refused_by_its_field(adapter, field, value):
    edit(adapter / "adapter_config.json", **{field: value}, another_that_is_off=False)
    with pytest.raises(ferl.FerlError, match=f"`{field}`") as refusal:
        log_probs(adapter)
    assert "another_that_is_off" not in str(refusal.value)


def test_an_adapters_tensor_with_no_place_is_refused(adapter):
    file, name = adapter / "adapter_model.safetensors", "base_model.model.lm_head.weight"
    save_file(load_file(file) | {name: torch.zeros(327, 64)}, file)
    with pytest.raises(ferl.FerlError, match=name):
        log_probs(adapter)


def test_an_adapter_beside_whole_weights_is_refused_until_its_base_is_named(
    cli, train, model, base, adapter, tmp_path
):
    expected = PeftModel.from_pretrained(oracle.load(model), adapter).eval()
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    for folder in [base, adapter]:
        assert "beside a whole model" in cli("export", folder, "--output", "out", status=1).err

    cli("export", base, "--base-model", base, "--output", "out")
    assert_computes(tmp_path / "out", expected)
    run = train(f"model.path={base}", f"model.lora_adapter_path={base}")
    oracle.assert_log_probs(expected, run.samples())
    assert_computes(run.folder, PeftModel.from_pretrained(oracle.load(model), run.adapter()).eval())


def test_one_adapter_does_not_replace_another_in_silence(train, adapter, tmp_path):
    other = shutil.copytree(adapter, tmp_path / "other")
    refused = train(f"model.path={adapter}", f"model.lora_adapter_path={other}", status=1)
    assert "this is an adapter" in refused.err


@pytest.mark.parametrize("has_record", [True, False], ids=["its own record", "the manifest"])
def test_a_lora_checkpoint_carries_its_overrides_and_checks_its_base(
    cli, train, settings, base, tmp_path, has_record
):
    run = train(*LORA, *WITH_YARN, f"model.path={base}")
    config = AutoConfig.from_pretrained(base)
    config.rope_parameters |= YARN
    expected = PeftModel.from_pretrained(oracle.load(base, config=config), run.adapter()).eval()
    if not has_record:
        (run.adapter() / "base_model.json").unlink()

    cli("export", run.folder, "--output", "out")
    oracle.assert_log_probs(oracle.load(tmp_path / "out"), [SAMPLE], actual=log_probs(run.folder))
    assert_computes(run.folder, expected)
    continued = train(f"model.path={base}", f"model.lora_adapter_path={run.folder}", name="next")
    oracle.assert_log_probs(expected, continued.samples())

    moved = base.rename(tmp_path / "moved")
    tiny.write_model(base, "qwen2", seed=1)
    for command in [
        ["export", run.folder, "--output", "again"],
        ["eval", *settings("eval"), f"model.path={run.folder}"],
        ["serve", run.folder, "--port", "0"],
    ]:
        assert "other weights than the adapter" in cli(*command, status=1).err
    cli("export", run.folder, "--output", "again", "--base-model", moved)
    assert_computes(tmp_path / "again", expected)


def test_a_change_to_one_weight_or_to_the_config_of_a_base_is_noticed(train, model, base, tmp_path):
    method = [*LORA, *KL_LOSS, f"model.path={base}"]
    run = train(*method)
    alone = shutil.copytree(run.adapter(), tmp_path / "alone")

    edit(base / "config.json", rope_theta=5.0)
    assert_computes(alone, PeftModel.from_pretrained(oracle.load(model), alone).eval())
    assert "not the model or adapter" in train(*method, steps(2), status=1).err

    shutil.copy(model / "config.json", base)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][200, 3] += 1
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(ferl.FerlError, match="other weights than the adapter"):
        log_probs(alone)
    assert "holds other weights" in train(*method, steps(2), status=1).err


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_scaling": YARN | {"attn_factor": 0.8782488562869419}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 512},
        {"unsloth_fixed": True, "transformers_version": "4.51.0", "pad_token_id": -1},
    ],
    ids=lambda fields: list(fields)[-1],
)
def test_a_config_is_read_as_transformers_reads_it(base, fields):
    edit(base / "config.json", **fields)
    assert_computes(base, oracle.load(base))


@pytest.mark.parametrize(
    "reader",
    [{"transformers_version": "6.0.0"}, {"auto_map": {"AutoModelForCausalLM": "own.Model"}}],
    ids=["a later transformers", "its own code"],
)
def test_an_unknown_field_is_refused_where_something_may_read_it(base, reader):
    edit(base / "config.json", **AutoConfig.from_pretrained(base).to_dict() | reader)
    log_probs(base)
    edit(base / "config.json", logit_scale=0.5)
    with pytest.raises(ferl.FerlError, match="`logit_scale`"):
        log_probs(base)


def test_only_a_token_that_no_conversation_holds_may_lack_an_embedding(train, models, tmp_path):
    model = shutil.copytree(models["llama"], tmp_path / "model")
    tokenizer = tiny.load_tokenizer(model)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(model)
    assert tokenizer.pad_token_id == tiny.VOCABULARY
    oracle.assert_log_probs(oracle.load(model), train(f"model.path={model}").samples())

    tokenizer.chat_template += "[PAD]"
    tokenizer.save_pretrained(model)
    assert "320 embeddings" in train(f"model.path={model}", name="other", status=1).err


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_reward_model_is_read_at_the_last_token_that_is_not_its_pad(train, tmp_path, has_adapter):
    kind, pad = AutoModelForSequenceClassification, tiny.ENDINGS.index("<|eot_id|>")
    folder = tiny.write_model(tmp_path / "judge", "llama", kind, num_labels=1, pad_token_id=pad)
    judge, tokenizer = oracle.load(folder, kind), tiny.load_tokenizer(folder)
    if has_adapter:
        # With a head of its own, and a template that ends in two pads.
        folder = write_adapter(oracle.load(folder, kind), tmp_path / "adapter", task_type="SEQ_CLS")
        judge = PeftModel.from_pretrained(judge, folder).eval()
        tokenizer.chat_template += "<|eot_id|>"
        tokenizer.save_pretrained(folder)
    run = train(
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={folder}",
    )
    for sample in run.samples():
        answer = {"role": "assistant", "content": sample["output"]}
        ids = tokenizer.apply_chat_template([*make_row(int(sample["gts"]))["prompt"], answer])
        assert ids["input_ids"][-1] == pad
        expected = judge(input_ids=torch.tensor([ids["input_ids"]])).logits.item()
        assert sample["score"] == pytest.approx(expected, abs=1e-4)
