"""Finds tool calls in a response, for custom loops that run tools themselves."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import BaseModel

_OPENING = re.compile(r"<tool_call>|<think>")
_ANY_OPENING_OR_END = re.compile(r"<tool_call>|</?think>")
# A call ends at the first closing tag outside its JSON strings.
_CALL = re.compile(r'((?:[^"<\\]|"(?:[^"\\]|\\.)*")*)</tool_call>', re.DOTALL)
_END_OF_BROKEN_CALL = re.compile(r"</tool_call>|<think>")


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
        if name not in cls._registry:
            raise ValueError(f"there is no tool parser `{name}`, only {', '.join(cls._registry)}")
        return cls._registry[name](tokenizer)

    @classmethod
    def register(cls, name: str) -> Callable[[Any], Any]:
        def add(parser: Any) -> Any:
            cls._registry[name] = parser
            return parser

        return add


@ToolParser.register("hermes")
class HermesToolParser(ToolParser):
    async def extract_tool_calls(
        self, responses_ids: list[int], tools: Any = None
    ) -> tuple[str, list[FunctionCall]]:
        """The text around the calls, and those calls that are well formed.

        Reasoning stays in the text, with any draft of a call that it holds.
        """
        text = self.tokenizer.decode(responses_ids)
        kept, calls, start = [], [], 0
        at = _after_reasoning(text, 0) if self._begins_in_reasoning(text) else 0
        while tag := _OPENING.search(text, at):
            if tag[0] == "<think>":
                at = _after_reasoning(text, tag.end())
            elif (call := _CALL.match(text, tag.end())) and (parsed := _parse(call[1])):
                kept.append(text[start : tag.start()])
                calls.append(parsed)
                start = at = call.end()
            elif not (end := _END_OF_BROKEN_CALL.search(text, tag.end())):
                break
            elif end[0] == "<think>":
                at = end.start()
            else:
                kept.append(text[start : tag.start()])
                start = at = end.end()
        return "".join(kept) + text[start:], calls

    def _begins_in_reasoning(self, text: str) -> bool:
        """The prompt is not known here, so the template and the first tag have to tell."""
        at = 0
        while tag := _ANY_OPENING_OR_END.search(text, at):
            if tag[0] != "<tool_call>":
                return tag[0] == "</think>" or self._template_opens_reasoning
            call = _CALL.match(text, tag.end())
            at = (call or tag).end()
        return self._template_opens_reasoning

    @functools.cached_property
    def _template_opens_reasoning(self) -> bool:
        if not getattr(self.tokenizer, "chat_template", None):
            return False
        question = [{"role": "user", "content": "?"}]
        prompt = self.tokenizer.apply_chat_template(
            question, add_generation_prompt=True, tokenize=False
        )
        return str(prompt).rstrip().endswith("<think>")


def _after_reasoning(text: str, start: int) -> int:
    end = text.find("</think>", start)
    return len(text) if end < 0 else end


def _parse(block: str) -> FunctionCall | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        call = json.loads(block)
        arguments = json.dumps(call["arguments"], ensure_ascii=False)
        return FunctionCall(name=call["name"], arguments=arguments)
    return None
