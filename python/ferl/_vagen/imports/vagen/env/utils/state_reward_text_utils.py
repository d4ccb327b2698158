"""The decorator that VAGEN's environments put on `step`."""

from typing import TypeVar

Step = TypeVar("Step")


def env_state_reward_wrapper(step: Step) -> Step:
    """In VAGEN it acts only under `use_state_reward`, which ferl refuses."""
    return step
