"""The base class of the configs of VAGEN Classic's environments."""

from dataclasses import dataclass, field
from typing import Any

_TAGS = [f"<{end}{name}>" for name in ("think", "answer") for end in ("", "/")]


@dataclass
class BaseEnvConfig:
    format_reward: float = 0.5
    image_placeholder: str = "<image>"
    special_token_list: list[str] | None = field(default_factory=_TAGS.copy)
    action_sep: str = ","

    def config_id(self) -> str:
        return repr(self)

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)
