"""What runs on transformers' own module: the choice of it, and every role and command."""

import gc
import json
import re
import shutil
import subprocess
import sys
from unittest import mock

import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.models.gemma3.modeling_gemma3 import Gemma3MLP

from ferl._transformers import adoption
from ferl._transformers.description import describe
from support import families, oracle, tiny
from support.data import write_rows
from support.runs import (
    KL_LOSS,
    PPO,
    assert_same_weights,
    gradient_error,
    read_tensors,
    started,
    steps,
    tokens,
)

FORCED = "model.backbone=transformers"
RECOMPUTED = "model.enable_gradient_checkpointing=true"


@pytest.fixture(scope="module")
def gemma2(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("gemma2"), "gemma2")


def changed(model, folder, **fields):
    config = shutil.copytree(model, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def assert_redone(run, model, trained, **options):
    actor = oracle.Learner(model)
    oracle.assert_log_probs(model, run.samples())
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()), **options)
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(trained)


def test_forced_it_gives_the_native_step_and_resumes_exactly(train):
    native = train(name="native")
    run = train(FORCED, RECOMPUTED, "actor.ppo_micro_batch_size_per_gpu=3")
    assert "(Qwen2 through transformers," in run.err and "through" not in native.err
    assert tokens(run) == tokens(native) and gradient_error(run, native) < 1e-5

    settings = [FORCED, RECOMPUTED, "actor.ppo_micro_batch_size_per_gpu=3", steps(2)]
    assert_same_weights(train(*settings), train(*settings, name="whole"))


@pytest.mark.slow
def test_it_takes_a_config_that_the_native_family_refuses(train, model, tmp_path):
    folder = changed(model, tmp_path / "gelu", hidden_act="gelu", attention_dropout=0.1)
    run = train(f"model.path={folder}")
    assert "runs through transformers" in run.err and "trains without dropout" in run.err
    assert_redone(run, oracle.load(folder), oracle.load(run.model()))
    refused = train(f"model.path={folder}", "model.backbone=native", name="native", status=1)
    assert "hidden_act" in refused.err
    ignored = changed(model, tmp_path / "interleaved", rope_interleaved=True)
    assert "rope_interleaved" in train(f"model.path={ignored}", name="other", status=1).err


def test_rope_that_depends_on_the_batch_is_kept_within_its_fixed_part(train, gemma2, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}
    folder = changed(gemma2, tmp_path / "dynamic", rope_parameters=rope, max_position_embeddings=40)
    assert "limit is 40" in train(f"model.path={folder}", status=1).err


def test_as_critic_and_reward_model(train, cli, gemma2, tmp_path):
    kinds = AutoModelForTokenClassification, AutoModelForSequenceClassification
    start, scorer = (
        families.write_model(tmp_path / kind.__name__, "gemma2", kind, num_labels=1)
        for kind in kinds
    )
    run = train(
        *PPO,
        f"model.path={gemma2}",
        f"critic.model.path={start}",
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={scorer}",
    )
    assert run.err.count("Gemma2 through transformers") == 3
    assert len({sample["score"] for sample in run.samples()}) > 8
    critic = oracle.Learner(oracle.load(start, kinds[0]))
    samples = oracle.with_gae_advantages(run.samples(), critic.model, gamma=1.0, lam=1.0)
    oracle.update_critic(critic, samples)
    critic.assert_metrics(run.metrics[1], "critic")
    critic.assert_same_change(oracle.load(run.model(role="critic"), kinds[0]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        pytest.param(
            "gpt_oss",
            {
                "target_modules": ["q_proj"],
                "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
            },
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_step_from_an_adapter_and_its_export(train, cli, tmp_path, name, options):
    model, start = families.write_model(tmp_path / "model", name), tmp_path / "adapter"
    config = LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    get_peft_model(oracle.load(model), config).save_pretrained(start)

    def adapted(adapter, **options):
        return PeftModel.from_pretrained(oracle.load(model), adapter, **options).eval()

    run = train(*KL_LOSS, RECOMPUTED, f"model.path={model}", f"model.lora_adapter_path={start}")
    trained = adapted(run.adapter())
    assert_redone(
        run, adapted(start, is_trainable=True), trained, kl_coef=0.5, reference=adapted(start)
    )
    cli("export", run.folder, "--output", "merged")
    merged = oracle.load(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, trained.merge_and_unload().state_dict())


@pytest.mark.slow
def test_sft_eval_and_serve(cli, settings, gemma2, tmp_path):
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    chats = write_rows(tmp_path / "chats.parquet", [{"messages": chat}] * 4)
    sft = [f"model.path={gemma2}", f"data.train_files={chats}", "data.train_batch_size=4"]
    cli("sft", *sft, "trainer.default_local_dir=sft", "trainer.logger=[console]", steps(1))
    trained = tmp_path / "sft/global_step_1/actor/huggingface"
    model, tokenizer = oracle.load(trained), tiny.load_tokenizer(trained)
    assert not model.lm_head.weight.equal(oracle.load(gemma2).lm_head.weight)

    assert "through transformers" in cli("eval", *settings(), f"model.path={trained}").err
    with started("serve", trained, "--port", "0", "--backbone", "transformers") as server:
        client = openai.OpenAI(base_url=server.stdout.readline().strip(), api_key="none")
        reply = client.chat.completions.create(
            model=str(trained), messages=chat[:1], temperature=0, max_tokens=12
        )
    prompt = tokenizer.apply_chat_template(
        chat[:1], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(prompt["input_ids"], do_sample=False, max_new_tokens=12)
    text = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert reply.choices[0].message.content == text != ""


@pytest.mark.slow
def test_a_routers_bias_is_used_and_never_trained(train, tmp_path):
    model = families.write_model(tmp_path / "model", "deepseek_v3")
    run = train(
        f"model.path={model}",
        RECOMPUTED,
        "actor.megatron.router_replay.mode=R3",
        "rollout.enable_rollout_routing_replay=true",
    )
    assert_redone(run, oracle.load(model), oracle.load(run.model()))
    assert run.metrics[1]["actor/moe/route_mismatch"] == 0 < run.metrics[1]["actor/moe/max_load"]
    before, after = read_tensors(model), read_tensors(run.model())
    biases = [name for name in before if "correction_bias" in name]
    assert biases and all(before[name].any() and before[name].equal(after[name]) for name in biases)


def test_replay_and_the_auxiliary_loss_are_those_of_the_native_layer(train, tmp_path):
    settings = [
        f"model.path={families.write_model(tmp_path / 'model', 'qwen3_moe')}",
        "actor.megatron.router_replay.mode=R2",
        "model.moe_router_load_balancing_type=aux_loss",
        "model.moe_aux_loss_coeff=0.5",
        "actor.ppo_epochs=2",
        "actor.optim.lr=3e-3",
    ]
    native, run = train(*settings, name="native"), train(*settings, FORCED, RECOMPUTED)
    routing = {name: it for name, it in native.metrics[1].items() if "/moe/" in name}
    assert routing["actor/moe/route_mismatch"] > 0
    assert {name: run.metrics[1][name] for name in routing} == pytest.approx(routing, rel=1e-3)
    assert gradient_error(run, native) < 1e-3


@pytest.mark.slow
def test_the_auxiliary_loss_of_a_sigmoid_router_is_over_its_normalised_scores(train, tmp_path):
    folder = families.write_model(tmp_path / "model", "deepseek_v3")
    run = train(
        f"model.path={folder}",
        "model.moe_router_load_balancing_type=aux_loss",
        "model.moe_aux_loss_coeff=1",
        "actor.optim.clip_grad=1e9",
        "custom_reward_function.name=constant",
    )
    model, outputs = oracle.load(folder), []
    router = model.model.layers[1].mlp.gate
    router.register_forward_hook(lambda *call: outputs.append(call[-1]))
    for sample in run.samples():
        model(torch.tensor([sample["prompt_ids"] + sample["response_ids"][:-1]]))
    logits, _, ids = map(torch.cat, zip(*outputs, strict=True))
    probabilities = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)
    loss = 8 * (ids.flatten().bincount(minlength=8) / ids.numel()) @ probabilities.mean(0)
    loss.backward()
    moments = load_file(run.checkpoint() / "actor" / "optimizer.safetensors")
    gradient = 10 * moments["model.layers.1.mlp.gate.weight.exp_avg"]
    assert (gradient - router.weight.grad).norm() < 1e-4 * gradient.norm()


@pytest.mark.slow
def test_what_would_go_wrong_is_not_offered():
    def spec(name, **fields):
        config = {"model_type": name, **tiny.SHAPE, **fields}
        return json.loads(describe(json.dumps(config)))["spec"]

    def is_split(spec):
        return spec["buckets"][0]["modules"][0]["weight"]["split"] == "Rows"

    assert is_split(spec("gemma3_text", **families.GEMMA3))
    routed = families.CONFIGS["deepseek_v3"]
    assert spec("deepseek_v2", **routed, topk_method="greedy")["buckets"][2]["routing"]
    limited = spec("deepseek_v2", **routed, topk_method="group_limited_greedy")
    assert not limited["buckets"][2]["routing"]

    with mock.patch.object(Gemma3MLP, "forward", centring):
        assert not is_split(spec("gemma3_text", **families.GEMMA3, initializer_range=0.1))


@pytest.mark.slow
def test_the_summary_names_the_experts_that_lora_leaves_out(train, gemma2, tmp_path):
    sizes = {"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 4}
    config = {"model_type": "llama4_text", **tiny.SHAPE, **sizes, "vocab_size": families.VOCABULARY}
    folder = shutil.copytree(gemma2, tmp_path / "llama4")
    (folder / "config.json").write_text(json.dumps(config))
    summary = train(f"model.path={folder}", "model.lora_rank=2", "--dry-run").err
    assert re.search(r"LoRA cannot adapt .*experts\.down_proj", summary), summary


def centring(mlp, x):
    """A mean over the width that workers would divide."""
    inner = mlp.gate_proj(x) * mlp.up_proj(x)
    return mlp.down_proj(inner - inner.mean(-1, keepdim=True))


def test_no_activation_outlives_its_pass(train, monkeypatch):
    storages, linear = [], adoption.linear

    def watched(*arguments):
        y = linear(*arguments)
        storages.append(StorageWeakRef(y.untyped_storage()))
        return y

    monkeypatch.setattr(adoption, "linear", watched)
    gc.disable()
    try:
        train(FORCED)
        assert storages and all(storage.expired() for storage in storages)
    finally:
        gc.enable()


def test_an_exception_in_the_module_is_an_error_with_its_place(train, gemma2, monkeypatch):
    def fail(*_):
        raise ValueError("no such layer")

    monkeypatch.setattr(adoption, "linear", fail)
    assert "ValueError: no such layer" in train(f"model.path={gemma2}", status=1).err


def test_a_native_run_needs_no_transformers_and_another_says_what_to_install(settings, gemma2):
    program = (
        "import sys, ferl\n"
        "assert ferl.cli(['train', *sys.argv[2:]]) == 0 and 'transformers' not in sys.modules\n"
        "sys.modules['transformers'] = None\n"
        "assert ferl.cli(['train', *sys.argv[2:], 'model.path=' + sys.argv[1]]) == 1\n"
    )
    command = [sys.executable, "-c", program, gemma2, *settings()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "ferl[transformers]" in result.stderr, result.stderr


def test_an_old_transformers_is_refused_with_its_version(train, gemma2, monkeypatch):
    monkeypatch.setattr("ferl._doctor.packages._version", lambda name: "4.57.1")
    error = train("--dry-run", f"model.path={gemma2}", status=1).err
    assert "4.57.1 is too old" in error and "ferl[transformers]" in error
