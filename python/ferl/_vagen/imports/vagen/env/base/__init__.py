"""VAGEN Classic's base classes."""

from pkgutil import extend_path

from .base_env import BaseEnv
from .base_env_config import BaseEnvConfig

__path__ = extend_path(__path__, __name__)
__all__ = ["BaseEnv", "BaseEnvConfig"]
