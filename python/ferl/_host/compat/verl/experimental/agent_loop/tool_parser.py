"""Finds tool calls in a response, for custom loops that run tools themselves."""

import functools
import json
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import BaseModel

from ferl._host import builtin


class FunctionCall(BaseModel):
    arguments: str
    """JSON text."""
    name: str
    tool_call_id: str | None = None


class ToolParser:
    _registry: ClassVar[dict[str, Any]] = {}

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @property
    def stop_token_ids(self) -> list[int]:
        return []

    @classmethod
    def get_tool_parser(cls, name: str, tokenizer: Any) -> Any:
        if name in cls._registry:
            return cls._registry[name](tokenizer)
        return _BuiltinParser(tokenizer, name)

    @classmethod
    def register(cls, name: str) -> Callable[[Any], Any]:
        def add(parser: Any) -> Any:
            cls._registry[name] = parser
            return parser

        return add


class _BuiltinParser(ToolParser):
    """One of ferl's own formats. The driver's parser does the work."""

    def __init__(self, tokenizer: Any, name: str = "hermes") -> None:
        super().__init__(tokenizer)
        self._name = name
        self._stops = self._parse()["stops"]

    @property
    def stop_token_ids(self) -> list[int]:
        added = self.tokenizer.get_added_vocab()
        return [added[stop] for stop in self._stops if stop in added]

    async def extract_tool_calls(
        self, responses_ids: list[int], tools: Any = None
    ) -> tuple[str, list[FunctionCall]]:
        """The text around the calls, and those calls that are well formed.

        Reasoning stays in the text, with any draft of a call that it holds.
        """
        decode, last = self.tokenizer.decode, responses_ids[-1:]
        is_special = len(last) > 0 and not decode(last, skip_special_tokens=True)
        parsed = self._parse(
            text=decode(responses_ids),
            ending=decode(last) if is_special else "",
            prompt=self._generation_prompt,
            tools=[
                tool.model_dump(exclude_none=True) if isinstance(tool, BaseModel) else tool
                for tool in tools or []
            ],
        )
        return parsed["text"], [
            FunctionCall(
                name=call["name"],
                arguments=json.dumps(call["arguments"], ensure_ascii=False),
                tool_call_id=call["id"],
            )
            for call in parsed["calls"]
        ]

    def _parse(self, **request: Any) -> Any:
        return builtin.call("parse_tool_calls", {"format": self._name, **request})

    @functools.cached_property
    def _generation_prompt(self) -> str:
        """The response's own is not known here, but any shows what the template opens."""
        if not getattr(self.tokenizer, "chat_template", None):
            return ""
        question = [{"role": "user", "content": "?"}]
        options = {
            **getattr(self.tokenizer, "apply_chat_template_kwargs", {}),
            "add_generation_prompt": True,
            "continue_final_message": False,
            "tokenize": False,
        }
        return str(self.tokenizer.apply_chat_template(question, **options))


@ToolParser.register("hermes")
class HermesToolParser(_BuiltinParser):
    """verl's name for it, which loops may extend."""
