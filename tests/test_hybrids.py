"""Models with the gated delta rule, whose past is a state and not a list of keys."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import ferl
from support import families, oracle
from support.callers import TOOLS, assert_grpo_step
from support.runs import KL_LOSS, LORA, assert_same_weights, read_tensors


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return families.write_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


def test_no_state_leaks_between_the_sequences_of_a_pack(hybrid):
    ids = torch.randint(families.VOCABULARY, (75,), generator=torch.Generator().manual_seed(0))
    first, changed, *others = (part.tolist() for part in ids.split([1, 1, 3, 70]))
    expected, results = oracle.load(hybrid), []
    for prompts in [[first, *others], [changed, *others]]:
        results.append(ferl.log_probs(str(hybrid), prompts, [[5]] * 3))
        samples = [{"prompt_ids": prompt, "response_ids": [5]} for prompt in prompts]
        oracle.assert_log_probs(expected, samples, actual=results[-1])
    assert results[0][0] != results[1][0] and results[0][1:] == results[1][1:]


def test_forks_turns_evictions_and_reused_slots_change_nothing(train, hybrid):
    common = [*TOOLS, f"model.path={hybrid}", "data.max_response_length=200"]
    roomy = train(*common, name="roomy")
    tight = ["rollout.gpu_memory_utilization=1e-9", "rollout.max_num_seqs=5"]
    evicted = train(*common, *tight, "rollout.max_num_batched_tokens=37", name="tight")
    assert evicted.metrics[1]["agent/recomputed_tokens"] > 0
    assert roomy.metrics[1]["agent/recomputed_tokens"] == 0
    assert evicted.samples() == roomy.samples()
    assert_same_weights(roomy, evicted)

    assert_grpo_step(roomy, hybrid)
    # Tensor by tensor, so that a small one such as `A_log` cannot hide behind the large.
    actor = oracle.Learner(oracle.load(hybrid))
    oracle.update_actor(actor, oracle.with_grpo_advantages(roomy.samples()))
    moments = load_file(roomy.checkpoint() / "actor" / "optimizer.safetensors")
    for name, weight in actor.weights.items():
        error = 10 * moments[f"{name}.exp_avg"] - weight.grad
        assert error.norm() < 1e-4 * weight.grad.norm(), name


def test_a_thousand_tokens_in_bf16_do_not_drift(train, tmp_path):
    """Each state fades by about a thousandth a token, which a state in bf16 would round away."""
    model = families.write_model(tmp_path / "model", "qwen3_5_text")
    tensors = read_tensors(model)
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.fill_(-7)
    save_file({name: x.bfloat16() for name, x in tensors.items()}, model / "model.safetensors")
    run = train(
        f"model.path={model}",
        "rollout.dtype=bfloat16",
        "rollout.ignore_eos=true",
        "rollout.n=2",
        "data.train_batch_size=1",
        "actor.ppo_mini_batch_size=1",
        "data.max_response_length=1000",
    )
    [sample, _] = run.samples()
    # transformers' one pass in bf16 also has its state in f32, so it shows what rounding must cost.
    narrow = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    narrow.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits.float())
    with torch.no_grad():
        exact, theirs = (oracle.log_probs(it, sample) for it in [oracle.load(model), narrow])
    errors = [(it - exact)[500:].abs().mean() for it in [torch.tensor(sample["log_probs"]), theirs]]
    assert errors[0] < errors[1]
    assert run.metrics[1]["rollout_corr/k3_kl"] < 1e-4


@pytest.mark.parametrize(
    "name", ["qwen3_5_text", pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow)]
)
def test_a_multimodal_checkpoint_trains_its_text_and_keeps_the_rest(train, tmp_path, name):
    model, kind = families.write_multimodal(tmp_path / "model", name), AutoModelForImageTextToText
    run = train(f"model.path={model}")
    actor = oracle.Learner(oracle.load(model, kind))
    oracle.assert_log_probs(actor.model, run.samples())
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()))
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(oracle.load(run.model(), kind))

    before, after = read_tensors(model), read_tensors(run.model())
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        is_kept = tensor.dtype == after[key].dtype and tensor.equal(after[key])
        assert is_kept == key.startswith(("model.visual.", "mtp.")), key


@pytest.mark.parametrize(
    "name", ["qwen3_5_text", pytest.param("qwen3_next", marks=pytest.mark.slow)]
)
def test_a_lora_step_that_recomputes_is_pefts_and_exports(train, cli, tmp_path, name):
    model, start = families.write_model(tmp_path / "model", name), tmp_path / "adapter"
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(oracle.load(model), config).save_pretrained(start)

    def adapted(adapter, **options):
        return PeftModel.from_pretrained(oracle.load(model), adapter, **options).eval()

    paths = [f"model.path={model}", f"model.lora_adapter_path={start}"]
    run = train(*LORA, *KL_LOSS, *paths, "model.enable_gradient_checkpointing=true")
    actor = oracle.Learner(adapted(start, is_trainable=True))
    oracle.assert_log_probs(actor.model, run.samples())
    samples = oracle.with_grpo_advantages(run.samples())
    oracle.update_actor(actor, samples, kl_coef=0.5, reference=adapted(start))
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(adapted(run.adapter()))

    cli("export", run.checkpoint(), "--output", tmp_path / "merged")
    trained = [oracle.log_probs(adapted(run.adapter()), sample).detach() for sample in samples[:1]]
    oracle.assert_log_probs(oracle.load(tmp_path / "merged"), samples[:1], actual=trained)
