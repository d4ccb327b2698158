"""VAGEN's environments in training, with each step redone from its rollout file in transformers."""

import json
import re
import shutil
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoProcessor

from support import oracle, seeing
from support.card_rules import FINAL_REWARD, card, reward, turns_to_win
from support.data import write_rows
from support.examples import run_script
from support.runs import read_tensors
from support.vision import write_json

CARDS = Path(__file__).with_name("support") / "cards.py"
RULES = "Name each card."
SEEDS, TURNS, TURN_LENGTH = [3, 4], 3, 5
GAMMA, HIGH_GAMMA, LAM = 0.9, 0.7, 0.8
DISCOUNTS = [f"algorithm.gamma={GAMMA}", f"algorithm.lam={LAM}"]
BOTH = ["lite", "classic"]


@pytest.fixture(scope="module")
def folder(vision_model):
    return vision_model("qwen3_vl")


@pytest.fixture(scope="module")
def processor(folder):
    return AutoProcessor.from_pretrained(folder)


@pytest.fixture(scope="module")
def critic_folder(folder, tmp_path_factory):
    """The actor with a random value head."""
    start = shutil.copytree(folder, tmp_path_factory.mktemp("critic") / "model")
    config = json.loads((start / "config.json").read_text())
    torch.manual_seed(0)
    head = torch.nn.Linear(config["text_config"]["hidden_size"], 1).state_dict(prefix="score.")
    save_file(read_tensors(start) | head, start / "model.safetensors", {"format": "pt"})
    write_json(start / "config.json", config | {"architectures": ["Qwen3VLForTokenClassification"]})
    return start


def load_critic(folder: Path, critic_folder: Path):
    model, tensors = seeing.load(folder), read_tensors(critic_folder)
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, 1)
    model.lm_head.load_state_dict({name: tensors[f"score.{name}"] for name in ("weight", "bias")})
    return model


def write_envs(file: Path, **entry) -> Path:
    write_json(file, {"envs": [entry]})
    return file


@pytest.fixture
def play(train, folder, tmp_path):
    """One step on two games of two samples each, with the rows and keys of that interface."""

    def run(interface: str, *arguments: str, status=0, **config):
        config["rules"] = RULES
        if interface == "lite":
            entry = {"name": "cards", "n_envs": 2, "seed_list": SEEDS, "config": config}
            entry |= {"max_turns": TURNS, "response_length_per_turn": TURN_LENGTH}
            rows = write_envs(tmp_path / "train.yaml", **entry)
            keys = ["rollout.n=2", "actor.ppo_mini_batch_size=2", "data.max_response_length=300"]
        else:
            blank = {"data_source": "cards", "prompt": [{"role": "user", "content": ""}]}
            infos = [{"env_name": "cards", "env_config": config, "seed": seed} for seed in SEEDS]
            rows = write_rows(tmp_path / "rows.parquet", [blank | {"extra_info": i} for i in infos])
            keys = ["rollout_manager.n_trajectory=2", f"rollout_manager.max_turns={TURNS}"]
            keys += [f"data.max_response_length={TURN_LENGTH}", "data.max_trajectory_length=300"]
            keys += ["actor.entropy_coeff=0", "algorithm.kl_ctrl.kl_coef=0"]
        return train(
            *("--recipe", "vagen", f"model.path={folder}", f"data.train_files={rows}"),
            f"+env_registry.cards={CARDS}:{interface.title()}Cards",
            *("data.train_batch_size=2", "data.shuffle=false", "data.val_files=[]"),
            *("rollout.agent.num_workers=1", *keys, *arguments),
            status=status,
        )

    return run


def shown_cards(part: dict, processor) -> list[tuple[int, int]]:
    """The seed and the turn of each observation in a sequence."""
    texts = processor.batch_decode([part["prompt_ids"], *oracle.runs(part, 0)])
    return [(int(seed), int(turn)) for seed, turn in re.findall(r"Card (\d+)\.(\d):", str(texts))]


def with_inputs(part: dict, processor, interface: str) -> dict:
    """Adds transformers' `inputs`, with the pictures that the observations' texts call for."""
    images = [card(*shown) for shown in shown_cards(part, processor)]
    if interface == "classic":
        images = [image.resize((512, 512), Image.Resampling.BICUBIC) for image in images]
    inputs = dict(processor.image_processor(images, return_tensors="pt"))
    ids = torch.tensor([part["prompt_ids"] + part["response_ids"]])
    sampled = torch.tensor([[0] * len(part["prompt_ids"]) + part["response_mask"]]).bool()
    is_image = ids == processor.image_token_id
    is_placeholder = is_image | (ids == processor.video_token_id)
    inputs["mm_token_type_ids"] = (is_image & ~sampled).long()
    inputs["input_ids"] = torch.where(sampled & is_placeholder, -ids, ids)
    further = [with_inputs(it, processor, interface) for it in part.get("further_sequences", [])]
    return part | {"inputs": inputs, "further_sequences": further}


def episodes(run, processor, interface: str, ends_on_success=True) -> list[dict]:
    """The step's samples, once their lengths, rewards and fields have been checked."""
    samples = [with_inputs(sample, processor, interface) for sample in run.samples()]
    for sample, seed in zip(samples, sorted(SEEDS * 2), strict=True):
        assert sample["input"].startswith(f"system\n{RULES}\nuser\nCard {seed}.0:")
        turns = oracle.turns(sample)
        assert len(turns) == min(TURNS, turns_to_win(seed) if ends_on_success else TURNS)
        assert max(map(len, turns)) <= TURN_LENGTH
        texts = processor.batch_decode(turns, skip_special_tokens=True)
        rewards = [reward(text, turn) for turn, text in enumerate(texts)]
        rewards[-1] += FINAL_REWARD * (interface == "classic")
        assert (sample["turn_rewards"], sample["score"]) == (rewards, sum(rewards))
        assert sample["turn"] == (len(turns) + 1) / 2
        assert sample["traj_success"] == (turns_to_win(seed) <= TURNS)
    assert run.metrics[1]["reward/field/traj_success"] == 0.5
    return samples


def assert_actor_step(run, folder: Path, samples: list[dict]) -> None:
    actor = oracle.Learner(seeing.load(folder))
    oracle.assert_log_probs(actor.model, samples)
    oracle.update_actor(actor, samples)
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(seeing.load(run.model()))


def spelt(ids: list[int]) -> str:
    return "".join(map(chr, ids))


def gains(rewards, values: torch.Tensor, gamma: float) -> torch.Tensor:
    """GAE as a sum of discounted errors."""
    errors = torch.as_tensor(rewards) + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
    weights = (gamma * LAM) ** torch.arange(len(errors))
    return torch.stack([errors[t:] @ weights[: len(errors) - t] for t in range(len(errors))])


def whitened(samples: list[dict]) -> list[dict]:
    every = torch.cat([sample["gains"] for sample in samples])
    return [it | {"advantage": (it["gains"] - every.mean()) / every.std()} for it in samples]


@pytest.mark.parametrize("interface", BOTH)
def test_grpo(play, folder, processor, interface):
    run = play(interface)
    samples = episodes(run, processor, interface)
    assert not any(sample["further_sequences"] for sample in samples)
    assert_actor_step(run, folder, oracle.with_grpo_advantages(samples))


@pytest.mark.parametrize("interface", BOTH)
def test_ppo_with_bi_level_gae(play, folder, critic_folder, processor, interface):
    run = play(
        interface,
        *("algorithm.adv_estimator=bi_level_gae", f"algorithm.high_level_gamma={HIGH_GAMMA}"),
        *(f"critic.model.path={critic_folder}", *DISCOUNTS),
    )
    critic = oracle.Learner(load_critic(folder, critic_folder))
    samples = episodes(run, processor, interface)
    for sample in samples:
        values = sample["values"] = oracle.outputs(critic.model, sample)[:, 0].detach()
        turns = values.split([*map(len, oracle.turns(sample))])
        at_ends = torch.stack([turn[-1] for turn in turns])
        returns = gains(sample["turn_rewards"], at_ends, HIGH_GAMMA) + at_ends
        inner = [
            gains([0.0] * (len(turn) - 1) + [last], turn, GAMMA)
            for turn, last in zip(turns, returns.tolist(), strict=True)
        ]
        sample["gains"] = torch.cat(inner)
        sample["returns"] = sample["gains"] + values
    oracle.update_critic(critic, samples)
    critic.assert_metrics(run.metrics[1], "critic")
    assert_actor_step(run, folder, whitened(samples))


def test_a_row_for_each_turn_with_no_concat_gae(play, folder, critic_folder, processor):
    run = play(
        "lite",
        *("trainer.concat_multi_turn=false", "algorithm.adv_estimator=no_concat_gae"),
        # Less than an observation takes, since it limits only each turn's response.
        *(f"critic.model.path={critic_folder}", "data.max_response_length=6", *DISCOUNTS),
    )
    critic = oracle.Learner(load_critic(folder, critic_folder))
    samples, errors = episodes(run, processor, "lite", ends_on_success=False), []
    for sample, seed in zip(samples, sorted(SEEDS * 2), strict=True):
        shown = [shown_cards(part, processor) for part in oracle.sequences(sample)]
        assert shown == [[(seed, turn)] for turn in range(TURNS)]
        replies = processor.batch_decode(oracle.turns(sample), skip_special_tokens=True)
        own, seen = sample["earlier_turns"][::2], sample["earlier_turns"][1::2]
        assert own == [{"own": True, "text": text} for text in replies[:-1]]
        for turn, (it, part) in enumerate(zip(seen, sample["further_sequences"], strict=True), 1):
            assert not it["own"] and f"{turn}:Well?" in it["text"]
            assert it["images"] == part["images"] and len(it["images"]) == 1
        lengths = [*map(len, oracle.turns(sample))]
        values = oracle.outputs(critic.model, sample)[[0, *accumulate(lengths[:-1])], 0]
        of_turns = gains(sample["turn_rewards"], values.detach(), GAMMA)
        sample["gains"] = of_turns.repeat_interleave(torch.tensor(lengths))
        errors.append((values - values.detach() - of_turns) ** 2)
    loss = 0.5 * oracle.aggregate(errors)
    critic.update(loss, vf_loss=loss)
    critic.assert_metrics(run.metrics[1], "critic")
    assert_actor_step(run, folder, whitened(samples))


def test_only_vagens_environments_get_the_open_think_tag_and_the_extras(train, model, tmp_path):
    thinker = shutil.copytree(model, tmp_path / "thinker")
    (thinker / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    (tmp_path / "games.py").write_text(
        "class Own:\n"
        "    def reset(self, seed, options):\n"
        "        return 'Go.', {'system_prompt': 'Rules.', 'max_turn_length': 'short'}\n"
        "    def step(self, text): return '', text.count('<think>'), True, False, {}\n"
        "    def final_reward(self): return 10\n"
        "class Lite:\n"
        "    def __init__(self, env_config): ...\n"
        "    async def system_prompt(self): return {'obs_str': 'Rules.'}\n"
        "    async def reset(self, seed): return {'obs_str': 'Go.'}, {}\n"
        "    async def step(self, text): return {}, int(text.startswith('<think>')), True, {}"
    )
    rows = [{"agent_name": "environment"}, {"agent_name": "gym_agent", "env_name": "Lite"}]
    run = train(
        *(f"model.path={thinker}", f"data.train_files={write_rows(tmp_path / 'r.jsonl', rows)}"),
        *("rollout.agent.environment=games.py:Own", "+env_registry.Lite=games.py:Lite"),
        *("data.train_batch_size=2", "actor.ppo_mini_batch_size=2", "data.val_files=[]"),
        "rollout.agent.num_workers=1",
    )
    assert {("Rules." in it["input"], it["score"]) for it in run.samples()} == {
        (False, 0),
        (True, 1),
    }


@pytest.mark.slow
def test_training_sees_the_window_that_sampling_saw(play, folder, processor):
    run = play("classic", "rollout_manager.window_size=1", "filter.enable=true")
    samples, lengths = episodes(run, processor, "classic"), []
    for sample in samples[2:]:
        first, second = oracle.sequences(sample)
        assert shown_cards(first, processor) == [(4, 0), (4, 1)]
        assert shown_cards(second, processor) == [(4, 1), (4, 2)]
        _, reply, observation = spelt(second["prompt_ids"]).partition(
            spelt(oracle.turns(sample)[1])
        )
        assert reply
        # The turn that is shown again counts once against the limit on length.
        lengths.append(len(first["response_ids"]) + len(observation) + len(second["response_ids"]))
    oracle.assert_log_probs(seeing.load(folder), samples)
    assert run.metrics[1]["response_length/max"] == max(lengths)
    assert run.metrics[1]["filter/train/top_p/num_total_groups"] == 2


@pytest.mark.slow
def test_an_exception_in_lites_step_ends_the_episode_and_is_reported(play):
    run = play("lite", raises_at=1)
    assert "`step` raised KeyError" in run.err and run.metrics[1]["reward/field/step_failed"] == 1
    for sample in run.samples():
        assert sample["turn_rewards"] == [sample["score"], 0]
        assert "the deck is empty" in sample["step_error"]


def test_wrong_environments_are_reported_together_before_any_weights_are_read(train, tmp_path):
    entries = {
        "unknown": {"env_name": "maze"},
        "judged": {"env_name": "sokoban", "env_config": {"use_state_reward": True}},
        "misspelt": {"env_name": "Sokoban", "env_config": {"boxes": 2}},
        "drawn": {"env_name": "frozenlake"},
    }
    write_json(file := tmp_path / "envs.yaml", entries)
    files = [f"data.train_files={file}", f"data.val_files={file}"]
    error = " ".join(train("--recipe", "vagen", *files, "--dry-run", status=1).err.split())
    for expected in ["+env_registry.maze=", "no LLM judge", "'boxes'", "the image is unusable"]:
        assert expected in error


def test_a_lite_script_finds_environments_of_both_kinds_in_a_checkout(train, tmp_path):
    dataset = {"path": "vagen/gym_agent_dataset.py", "name": "AgenticDataset"}
    registry = {"Mine": "vagen.envs.mine.Mine", "Unused": "vagen.envs.simulator.Simulator"}
    registry["old"] = "vagen.envs.mine.Old"
    loop = {"name": "gym_agent", "_target_": "vagen.agent_loop.gym_agent_loop.GymAgentLoop"}
    files = {
        "configs/main.yaml": {
            "defaults": ["ppo_trainer", "env_registry", "_self_"],
            "data": {"custom_cls": dataset, "return_multi_modal_inputs": True},
            "trainer": {"log_image": {"enable": False}},
            "huggingface_hub": {"hf_save_freq": None, "private": False},
        },
        "configs/env_registry.yaml": {"env_registry": registry},
        "configs/agent.yaml": [loop],
        "envs/rows.yaml": {"envs": [{"name": name, "n_envs": 2} for name in ("Mine", "old")]},
    }
    for name, content in files.items():
        (file := tmp_path / "vagen" / name).parent.mkdir(parents=True, exist_ok=True)
        write_json(file, content)
    for package in ("vagen", "vagen/envs"):
        (tmp_path / package / "__init__.py").write_text("import a_simulator_that_is_missing")
    (tmp_path / "vagen/envs/mine.py").write_text(
        "from .gym_image_env import GymImageEnv\n"
        "class Mine(GymImageEnv):\n"
        "    async def reset(self, seed): return {'obs_str': 'Go.'}, {}\n"
        "    async def close(self): ...\n"
        "    step = system_prompt = close\n"
        "from vagen.env.base import BaseEnvConfig\n"
        "class Old:\n"
        "    def __init__(self, config: BaseEnvConfig): self.system_prompt = config.config_id\n"
        "    def reset(self, seed): return {'obs_str': 'Go.'}, {}"
    )
    run = train(
        *("--config-path=vagen/configs", "--config-name=main", "--dry-run", "data.val_files=[]"),
        "rollout.agent.agent_loop_config_path=vagen/configs/agent.yaml",
        "data.train_files=vagen/envs/rows.yaml",
    )
    assert "gym_agent for 4 rows" in run.err + run.out


def test_a_game_needs_no_code_and_shared_seeds_are_pointed_out(train, tmp_path):
    entry = {"name": "FrozenLake", "n_envs": 4, "seed": [0, 3, 1], "response_length_per_turn": 4}
    file = write_envs(tmp_path / "envs.yaml", **entry, data_source="lake")
    run = train(
        *("--recipe", "vagen", f"data.train_files={file}", f"data.val_files={file}"),
        *("data.max_prompt_length=900", "trainer.test_freq=1"),
    )
    assert "training has 4 seeds of the validation data too" in " ".join(run.err.split())
    assert run.metrics[1]["val-aux/lake/traj_success/mean@1"] == 0
    boards = {sample["input"] for sample in run.samples()}
    assert len(boards) == 4 and boards == {sample["input"] for sample in run.validation(1)}


@pytest.mark.slow
def test_the_example_runs(vision_model, tmp_path):
    model = f"model.path={vision_model('idefics3')}"
    run = run_script(
        "vagen", tmp_path, model, "trainer.device=cpu", "trainer.total_training_steps=1"
    )
    assert run.series("reward/unscored") == [0]
    assert {"val-aux/sokoban/traj_success/mean@1"} <= run.metrics[1].keys()
