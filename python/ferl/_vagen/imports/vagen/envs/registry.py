"""VAGEN Lite's environments by name."""

from ferl._vagen import registry

get_env_cls = registry.find_class
list_envs = registry.names


def register_env(name: str, env_cls: type) -> None:
    registry.LITE[name] = env_cls
