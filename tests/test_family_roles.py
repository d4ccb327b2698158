"""Each kind of family in every role and command, and the files that it leaves."""

import json
import re
from pathlib import Path

import openai
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from support import families, oracle, tiny
from support.data import make_row, write_rows
from support.runs import (
    KL_LOSS,
    LORA,
    PPO,
    REWARDS,
    Run,
    assert_same_weights,
    read_tensors,
    started,
    steps,
)
from support.scorers import Scorer, write_scorer

QUICK = ["qwen3_5_moe"]
SLOW = [
    *("qwen3_moe", "granitemoe", "qwen3_next", "qwen3_5"),
    *("gemma3", "gpt_oss", "deepseek_v3", "gpt2"),
]
# What a checkpoint has, and training must leave as it is.
UNTRAINED = re.compile(r"visual\.|vision_tower|multi_modal_projector|^mtp\.|e_score_correction")
SAVE_EACH_STEP = ["trainer.save_freq=1", "actor.optim.lr=1e-2"]


@pytest.fixture(
    scope="module", params=[*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def model(request, tmp_path_factory) -> Path:
    name, folder = request.param, tmp_path_factory.mktemp("model")
    if name.startswith("qwen3_5"):
        families.write_multimodal(folder, f"{name}_text")
    else:
        families.write_model(folder, name)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 4}')
    return folder


def config_of(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def load(folder: Path):
    """With the class that the folder names."""
    return oracle.load(folder, getattr(transformers, config_of(folder)["architectures"][0]))


def assert_saved_as_it_came(saved: Path, model: Path) -> None:
    ours, theirs = read_tensors(saved), read_tensors(model)
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}
    for name in filter(UNTRAINED.search, theirs):
        # An export converts a tower that ferl can load, since it may have been trained.
        dtype = ours[name].dtype if "visual." in name else theirs[name].dtype
        torch.testing.assert_close(ours[name], theirs[name].to(dtype), rtol=0, atol=0)
    assert config_of(saved)["architectures"] == config_of(model)["architectures"]
    assert (saved / "preprocessor_config.json").read_text() == '{"patch_size": 4}'


def test_actor_reference_critic_and_reward_model_resume_and_export(cli, train, model, tmp_path):
    scorer = write_scorer(model, tmp_path / "scorer")
    method = [
        *PPO,
        *KL_LOSS,
        f"critic.model.path={scorer}",
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={scorer}",
        "trainer.save_freq=1",
        "trainer.remove_previous_ckpt=true",
    ]
    run, critic = train(*method), oracle.Learner(Scorer(scorer))
    assert run.metrics[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-8)
    tokenizer = tiny.load_tokenizer(scorer)
    for sample in run.samples()[::5]:
        answer = {"role": "assistant", "content": sample["output"]}
        ids = tokenizer.apply_chat_template([*make_row(int(sample["gts"]))["prompt"], answer])
        expected = critic.model(input_ids=torch.tensor([ids["input_ids"]])).logits[0, -1].item()
        assert sample["score"] == pytest.approx(expected, abs=1e-4)
    oracle.update_critic(critic, oracle.with_gae_advantages(run.samples(), critic.model, 1, 1))
    critic.assert_metrics(run.metrics[1], "critic")
    critic.assert_same_change(Scorer(run.model(role="critic")))

    # The last step is saved after the checkpoint that the run resumed from has been pruned.
    run = train(*method, steps(4))
    assert run.saved_steps() == [3, 4]
    assert_same_weights(run, train(*method, steps(4), name="whole"))
    assert_saved_as_it_came(run.model(), model)
    cli("export", run.folder, "--output", "out", "--dtype", "bfloat16")
    assert_saved_as_it_came(tmp_path / "out", model)
    load(tmp_path / "out")


def test_peft_and_the_export_compute_what_a_new_adapter_does(cli, train, model, tmp_path):
    run = train(*LORA, *SAVE_EACH_STEP)
    factors, adapted = read_tensors(run.adapter()), re.search(r"adapter +on (.*)", run.err)[1]
    assert all(tensor.any() or UNTRAINED.search(name) for name, tensor in factors.items())
    has_experts = any(
        weight.ndim == 3 and "experts" in n for n, weight in load(model).named_parameters()
    )
    assert ("experts.down_proj" in adapted) == has_experts

    run = train(*LORA, *SAVE_EACH_STEP, steps(2))
    peft = PeftModel.from_pretrained(load(model), run.adapter(1)).eval()
    assert sum("lora_" in name for name in peft.state_dict()) == len(factors)
    oracle.assert_log_probs(peft, run.samples(2))
    if config_of(model)["model_type"].startswith("qwen3_5"):
        # Its class for text alone has other names, and must not load as if with no adapter.
        with pytest.raises(ValueError, match=r"not found|No modules"):
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), run.adapter(1))
    cli("export", run.checkpoint(1), "--output", "out", "--dtype", "float32")
    oracle.assert_log_probs(load(tmp_path / "out"), run.samples(2))
    assert_saved_as_it_came(tmp_path / "out", model)


@pytest.mark.filterwarnings("ignore:You have passed exclude_modules", "ignore:fan_in_fan_out")
def test_a_step_from_an_adapter_that_peft_made(train, model, tmp_path):
    base, start = load(model), tmp_path / "adapter"
    experts = {
        n.split(".", 4)[-1] for n, w in base.named_parameters() if "experts" in n and w.ndim == 3
    }
    config = LoraConfig(
        r=3,
        target_modules="all-linear",
        exclude_modules=".*(visual|vision_tower).*",
        target_parameters=sorted(experts) or None,
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    get_peft_model(base, config).save_pretrained(start)
    run = train(f"model.lora_adapter_path={start}")
    actor = oracle.Learner(PeftModel.from_pretrained(load(model), start, is_trainable=True).eval())
    oracle.assert_log_probs(actor.model, run.samples())
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()))
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(PeftModel.from_pretrained(load(model), run.adapter()))


def test_sft_then_eval_and_serve(cli, model, val_file, device, tmp_path):
    ask, answer = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}
    tokenizer = tiny.load_tokenizer(model)
    prompt = tokenizer.apply_chat_template([ask], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template([ask, answer])["input_ids"]
    rows = write_rows(tmp_path / "sft.jsonl", [{"messages": [ask, answer]}])
    place = [f"trainer.device={device}", "trainer.default_local_dir=sft", "engine.dtype=float32"]
    data = [f"data.train_files={rows}", "data.train_batch_size=1"]
    cli("sft", f"model.path={model}", *data, "optim.lr=1e-3", steps(1), *place)
    learner, trained = oracle.Learner(load(model)), load(Run("", "", tmp_path / "sft").model())
    # The template ends the turn with a newline, which is not learned.
    sample = {"prompt_ids": prompt, "response_ids": whole[len(prompt) : -1]}
    learner.update(-oracle.log_probs(learner.model, sample).mean())
    learner.assert_same_change(trained)

    scoring = [f"data.val_files={val_file}", f"custom_reward_function.path={REWARDS}"]
    dump = ["data.max_response_length=6", "trainer.validation_data_dir=eval/validation"]
    cli("eval", "model.path=sft", "trainer.device=cpu", *scoring, *dump)
    oracle.assert_log_probs(trained, Run("", "", tmp_path / "eval").validation())

    with started("serve", "sft", "--port", "0", "--served-model-name", "m") as server:
        url, options = server.stdout.readline().strip(), {"max_tokens": 1, "n": 8, "seed": 0}
        assert url.startswith("http://127.0.0.1:"), url or server.stderr.read()
        with openai.OpenAI(base_url=url, api_key="none") as client:
            chat = client.chat.completions
            answers = chat.create(
                model="m", messages=[ask], logprobs=True, top_logprobs=1, **options
            )
    # An answer that ends at once has no token.
    best = next(token for it in answers.choices for token in it.logprobs.content).top_logprobs[0]
    expected = trained(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max()
    assert best.logprob == pytest.approx(expected.item(), abs=1e-3)
