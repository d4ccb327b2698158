"""The base class of VAGEN Lite's environments that show images."""

from .gym_base_env import GymBaseEnv


class GymImageEnv(GymBaseEnv):
    """An observation is `{"obs_str": text, "multi_modal_input": {"<image>": images}}`."""
