"""The base class of VAGEN Classic's environments."""

from abc import ABC, abstractmethod
from typing import Any


class BaseEnv(ABC):
    """An observation is `{"obs_str": text, "multi_modal_data": {"<image>": images}}`."""

    @abstractmethod
    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """The first observation, and an `info` that is not read."""

    @abstractmethod
    def step(self, llm_raw_response: str) -> tuple[dict[str, Any], float, bool, dict[str, Any]]:
        """The observation, the turn's reward, whether the episode is over, and `info`."""

    @abstractmethod
    def system_prompt(self) -> str: ...

    @abstractmethod
    def close(self) -> None: ...

    def compute_reward(self) -> float:
        """Added to the last turn's reward, however the episode ended."""
        return 0.0
