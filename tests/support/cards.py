"""One game, written to each of VAGEN's interfaces. Each turn shows a card, and any reply earns."""

from dataclasses import dataclass

from card_rules import FINAL_REWARD, card, reward, turns_to_win
from vagen.env import REGISTERED_ENV
from vagen.env.base.base_env import BaseEnv
from vagen.env.base.base_env_config import BaseEnvConfig
from vagen.env.utils.parse_utils import PARSE_FUNC_MAP
from vagen.envs.gym_image_env import GymImageEnv


class Table:
    def deal(self, seed):
        self.seed, self.turn = seed, 0

    def show(self, key):
        text = f"Card {self.seed}.{self.turn}:<image>Well?"
        return {"obs_str": text, key: {"<image>": [card(self.seed, self.turn)]}}

    def play(self, text):
        self.turn += 1
        has_won = self.turn == turns_to_win(self.seed)
        metrics = {"turn_metrics": {"turn": self.turn}, "traj_metrics": {"success": has_won}}
        return reward(text, self.turn - 1), has_won, {"metrics": metrics}


class LiteCards(Table, GymImageEnv):
    async def system_prompt(self):
        return {"obs_str": self.config["rules"]}

    async def reset(self, seed):
        self.deal(seed)
        return self.show("multi_modal_input"), {}

    async def step(self, action_str):
        if self.turn == self.config.get("raises_at"):
            raise KeyError("the deck is empty")
        earned, has_won, info = self.play(action_str)
        # It is never done, so success or `max_turns` has to end it.
        return self.show("multi_modal_input"), earned, False, info | {"success": has_won}

    async def close(self): ...


@dataclass
class CardsConfig(BaseEnvConfig):
    rules: str = ""


class ClassicCards(Table, BaseEnv):
    def __init__(self, config):
        self.config = config

    def system_prompt(self):
        return self.config.get("rules")

    def reset(self, seed=None):
        self.deal(seed)
        return self.show("multi_modal_data"), {}

    def step(self, llm_raw_response):
        parsed = PARSE_FUNC_MAP["free_think"](response=llm_raw_response, max_actions=1)
        earned, has_won, info = self.play(parsed["llm_raw_response"])
        return self.show("multi_modal_data"), earned, has_won, info | parsed

    def compute_reward(self):
        return FINAL_REWARD

    def close(self): ...


REGISTERED_ENV["cards"] = {"env_cls": ClassicCards, "config_cls": CardsConfig}
