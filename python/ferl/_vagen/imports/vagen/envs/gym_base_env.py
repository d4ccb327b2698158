"""The base class of VAGEN Lite's environments."""

from abc import ABC, abstractmethod
from typing import Any


class GymBaseEnv(ABC):
    def __init__(self, env_config: dict[str, Any]) -> None:
        self.config = env_config

    @abstractmethod
    async def reset(self, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The first observation, and an `info` that is not read."""

    @abstractmethod
    async def step(self, action_str: str) -> tuple[dict[str, Any], float, bool, dict[str, Any]]:
        """The observation, the turn's reward, whether the episode is over, and `info`."""

    @abstractmethod
    async def system_prompt(self) -> dict[str, Any]:
        """In the form of an observation."""

    @abstractmethod
    async def close(self) -> None: ...
