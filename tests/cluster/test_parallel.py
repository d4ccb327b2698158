"""Workers on Ray give the update of a single process, in every layout."""

import pytest
from transformers import AutoModelForTokenClassification

from support import callers, families, tiny
from support.callers import EPISODES, PLUGINS, SUMS, TOOLS
from support.data import question, write_rows
from support.faults import Sabotage, faults_in
from support.runs import KL_LOSS, LORA, PPO, SPIN, Run, read_tensors
from support.updates import (
    TWO_STEPS,
    UNCLIPPED,
    WARM_UP,
    assert_same_metrics,
    assert_same_tokens,
    assert_same_update,
    flat,
    resume_first_step,
)


def assert_layout(run: Run, data: int, tensor: int) -> None:
    split = f"({data} data-parallel x {tensor} tensor-parallel)"
    assert split in run.err if data * tensor > 1 else "data-parallel" not in run.err


@pytest.fixture
def train_in(cluster, train):
    """Trains in a layout, and checks that it is the one that ran."""

    def run(data: int, tensor: int, *arguments: str, name: str = "run") -> Run:
        workers = f"trainer.n_workers_per_node={data * tensor}"
        run = train(*arguments, workers, f"rollout.tensor_model_parallel_size={tensor}", name=name)
        assert_layout(run, data, tensor)
        return run

    return run


# A second mini-batch of one prompt leaves some workers nothing to train on: GRPO's rewards for it
# are equal, and PPO has one response to it. SPIN takes its whole batch at once.
METHODS = {
    "grpo": [
        "data.train_batch_size=5",
        "custom_reward_function.name=constant_on_even_rows",
        "data.shuffle=false",
    ],
    "ppo": [*PPO, "rollout.n=1", "data.train_batch_size=9", "actor.ppo_mini_batch_size=8"],
    "spin": [*SPIN, "data.train_batch_size=5"],
}


@pytest.fixture(scope="module")
def critic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("critic")
    return tiny.write_model(folder, "qwen2", AutoModelForTokenClassification, seed=1, num_labels=1)


@pytest.mark.parametrize(("data", "tensor"), [(2, 1), (3, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("method", METHODS)
def test_the_update_of_a_single_process(train_in, train, model, critic, method, data, tensor):
    common = [*METHODS[method], *UNCLIPPED, *TWO_STEPS, *WARM_UP, f"critic.model.path={critic}"]
    alone = train(*common, name="alone")
    run = train_in(data, tensor, *common)

    assert_same_tokens(run, alone, 1)
    assert_same_metrics(run, alone, 1)
    assert_same_update(run, alone, model, step=1)
    if method == "ppo":
        assert_same_update(run, alone, critic, "critic", step=1)
    share = run.series("perf/actor_optimizer_gb")[0] / alone.series("perf/actor_optimizer_gb")[0]
    assert share == pytest.approx(1 / (data * tensor), rel=0.03)


@pytest.mark.parametrize(("name", "data", "tensor"), [("gemma3_text", 2, 2), ("gpt_oss", 2, 1)])
def test_transformers_own_module(train_in, train, tmp_path, name, data, tensor):
    model = families.write_model(tmp_path / "model", name)
    common = [f"model.path={model}", *METHODS["grpo"], *UNCLIPPED, *TWO_STEPS, *WARM_UP]
    alone, run = train(*common, name="alone"), train_in(data, tensor, *common)
    assert_same_tokens(run, alone, 1)
    assert_same_update(run, alone, model, step=1)


def test_a_worker_lost_between_two_layouts_is_named_and_the_run_goes_on(cluster, train, tmp_path):
    model = families.write_model(tmp_path / "model", "gemma3_text")
    common = [f"model.path={model}", *METHODS["grpo"], *UNCLIPPED, *TWO_STEPS, *WARM_UP]
    sabotage = Sabotage(tmp_path / "run")
    sabotage.while_rearranging(step=1)
    alone = train(*common, name="alone")
    run = train(
        *common,
        "trainer.n_workers_per_node=2",
        "actor.tensor_model_parallel_size=2",
        "rollout.tensor_model_parallel_size=1",
        "trainer.max_restarts=1",
        *sabotage.settings(),
    )
    assert_layout(run, 1, 2)
    assert "sampling: 2 data-parallel x 1 tensor-parallel" in run.err
    [fault] = faults_in(run.folder)
    assert (fault["rank"], fault["phase"], fault["step"]) == (1, "sampling", 2)
    assert "while sampling in step 2, it was killed by SIGKILL" in run.err
    assert_same_tokens(run, alone, 2)
    assert_same_update(run, alone, model, step=2)


SHARDED = ("actor.fsdp_config.fsdp_size=2", "weights sharded over 2")
DIVIDED = ("actor.expert_model_parallel_size=2", "experts over 2")


# GPT-2's module reads its norms and its table of positions itself, and DeepSeek-V3's a router and
# a buffer. The mixtures have no KL loss, with which their second step varies with the packing.
@pytest.mark.parametrize(
    ("name", "keys", "layout", "described"),
    [
        ("gpt2", ["model.enable_gradient_checkpointing=false", *KL_LOSS], *SHARDED),
        ("deepseek_v3", ["model.enable_gradient_checkpointing=true"], *SHARDED),
        ("gpt_oss", ["model.enable_gradient_checkpointing=true"], *DIVIDED),
    ],
)
def test_transformers_own_module_on_a_share_of_its_weights(
    cluster, train, tmp_path, name, keys, layout, described
):
    model = families.write_model(tmp_path / "model", name)
    common = [f"model.path={model}", *METHODS["grpo"], *UNCLIPPED, *TWO_STEPS, *WARM_UP, *keys]
    alone = train(*common, name="alone")
    run = train(*common, "trainer.n_workers_per_node=2", layout)
    assert described in run.err
    assert_same_tokens(run, alone, 1)
    assert_same_metrics(run, alone, 1)
    assert_same_update(run, alone, model, step=1)


def test_spin_with_fewer_rows_than_workers(train_in, train, model):
    common = [*SPIN, *UNCLIPPED, "data.train_batch_size=1", "actor.ppo_mini_batch_size=1"]
    assert_same_update(train_in(3, 1, *common), train(*common, name="alone"), model)


@pytest.mark.oldest_ray
def test_a_checkpoint_of_two_workers_resumes_in_other_layouts(train_in):
    common = [*PPO, *UNCLIPPED, *TWO_STEPS]
    whole = train_in(2, 1, *common, name="whole")
    resume = resume_first_step(whole)
    for data, tensor in [(1, 1), (3, 1), (1, 2)]:
        resumed = train_in(data, tensor, *common, *resume, name=f"{data}x{tensor}")
        assert list(resumed.metrics) == [2]
        assert_same_tokens(resumed, whole, 2)
        for role in ["actor", "critic"]:
            assert_same_update(resumed, whole, whole.model(1, role), role)


def test_an_adapter_with_its_reference_and_recomputation(train_in, train, models):
    # A has a gradient, and the KL term too, only once the first step has moved B.
    common = [
        f"model.path={models['qwen3']}",
        *LORA,
        *KL_LOSS,
        *UNCLIPPED,
        "model.enable_gradient_checkpointing=true",
        "actor.entropy_coeff=0.3",
        "rollout.temperature=0.7",
        "rollout.top_k=40",
        "rollout.top_p=0.9",
        *TWO_STEPS,
        "trainer.test_freq=2",
    ]
    alone = train(*common, name="alone")
    run = train_in(2, 2, *common, *resume_first_step(alone))
    # The frozen base goes to the sampler's layout and back.
    sizes = ["actor.tensor_model_parallel_size=1", "rollout.tensor_model_parallel_size=2"]
    workers = "trainer.n_workers_per_node=2"
    alternating = train(*common, *resume_first_step(alone), workers, *sizes, name="alternating")
    assert_layout(alternating, 2, 1)
    assert "sampling: 1 data-parallel x 2 tensor-parallel" in alternating.err
    for each in (run, alternating):
        assert_same_tokens(each, alone, 2)
        assert_same_metrics(each, alone, 2)
        assert_same_update(each, alone, alone.adapter(1))


def test_bfloat16_keeps_its_master_weights_in_f32(train_in, model):
    # Far less than bf16 can add to a weight.
    run = train_in(2, 2, "rollout.dtype=bfloat16", "actor.optim.lr=1e-6")
    change = flat(read_tensors(run.model())) - flat(read_tensors(model))
    assert change.abs().median() == pytest.approx(1e-6, rel=0.1)
    assert run.metrics[1]["training/rollout_probs_diff_max"] < 0.02


AGENTS = {
    "tools": TOOLS,
    "calls over http": [
        f"rollout.agent.function={PLUGINS}:tool_user",
        "+rollout.agent.kwargs={log: usage.jsonl, stream: true}",
    ],
}


@pytest.mark.parametrize("agent", AGENTS)
def test_episodes_of_several_turns(train_in, train, tmp_path, agent):
    model = callers.write_model(tmp_path / "adder", "qwen2", SUMS)
    common = [*EPISODES, *AGENTS[agent], "actor.optim.clip_grad=1e9", f"model.path={model}"]
    if agent != "tools":
        (model / "chat_template.jinja").write_text(callers.SHOWS_CALLS)
        file = write_rows(tmp_path / "own.jsonl", [{"question": question(i)} for i in range(4)])
        common += [f"data.train_files={file}", "data.val_files=[]"]
    alone = train(*common, name="alone")
    run = train_in(2, 2, *common)

    callers.assert_grpo_step(run, model)
    assert_same_tokens(run, alone, 1)
    assert_same_update(run, alone, model)
    # So each turn went to the replica that had the one before.
    assert run.metrics[1]["agent/recomputed_tokens"] == 0


def test_supervised_training(cluster, cli, models, tmp_path):
    answers = [{"role": "assistant", "content": "It is" + " 7" * index} for index in range(5)]
    rows = [{"messages": [{"role": "user", "content": question(i)}, answers[i]]} for i in range(5)]
    file = write_rows(tmp_path / "sft.parquet", rows)

    def sft(name: str, *arguments: str) -> Run:
        output = cli(
            "sft",
            f"model.path={models['llama']}",
            f"data.train_files={file}",
            "data.train_batch_size=5",
            "optim.clip_grad=1e9",
            "trainer.device=cpu",
            "trainer.total_training_steps=1",
            f"trainer.default_local_dir={tmp_path / name}",
            *arguments,
        )
        return Run(output.out, output.err, tmp_path / name)

    run = sft("run", "trainer.n_workers_per_node=4", "engine.tensor_model_parallel_size=2")
    assert_layout(run, 2, 2)
    assert_same_update(run, sft("alone"), models["llama"])
