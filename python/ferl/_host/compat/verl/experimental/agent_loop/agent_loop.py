"""The base class of custom agent loops, with the helpers of verl 0.6 to 0.9."""

import abc
import asyncio
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from ferl._host.agents.loop_images import expand, images_of
from ferl._host.agents.markers import Markers
from ferl._host.agents.media import modality_of
from ferl._host.agents.shown import parts_in

Messages = list[dict[str, Any]]
Merged = tuple["MergeResult", list[int], list[float] | None]

# Stands for what the model said, while the text that follows it is rendered.
_SAID = "ferl7f3a9c"
_QUESTION = {"role": "user", "content": "?"}

_agent_loop_registry: dict[str, dict[str, str]] = {}


class AgentLoopMetrics(BaseModel):
    generate_sequences: float = 0.0
    tool_calls: float = 0.0
    compute_score: float = 0.0
    num_preempted: int = -1


class AgentLoopOutput(BaseModel):
    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    """1 for the model's own tokens, 0 for the others."""
    response_logprobs: list[float] | None = None
    routed_experts: Any = None
    multi_modal_data: dict[str, Any] | None = None
    reward_score: float | None = None
    """If set, no reward function is called."""
    num_turns: int = 0
    metrics: AgentLoopMetrics = AgentLoopMetrics()
    extra_fields: dict[str, Any] = {}


@dataclass
class DictConfigWrap:
    config: Any


@dataclass
class ToolListWrap:
    tools: list[Any]


@dataclass(frozen=True)
class MergeResult:
    token_ids: list[int]
    appended_token_count: int
    kind: str
    inserted_token_ids: list[int] = field(default_factory=list)
    removed_prefix_token_count: int = 0


def register(agent_name: str) -> Callable[[Any], Any]:
    def add(loop: Any) -> Any:
        _agent_loop_registry[agent_name] = {"_target_": f"{loop.__module__}.{loop.__qualname__}"}
        return loop

    return add


class AgentLoopBase(abc.ABC):
    """One instance is made for each episode."""

    _class_initialized = False

    def __init__(
        self,
        trainer_config: DictConfigWrap,
        server_manager: Any,
        tokenizer: Any,
        processor: Any = None,
        dataset_cls: Any = None,
        data_config: DictConfigWrap | None = None,
        **kwargs: Any,
    ) -> None:
        self.config = trainer_config.config
        self.init_class(config=self.config, tokenizer=tokenizer, processor=processor, **kwargs)
        self.rollout_config = self.config.actor_rollout_ref.rollout
        self.data_config = self.config.data
        self.server_manager = server_manager
        self.tokenizer = tokenizer
        self.processor = processor
        self.dataset_cls = dataset_cls
        self.apply_chat_template_kwargs = self.data_config.get("apply_chat_template_kwargs", {})
        self.loop = asyncio.get_running_loop()

    @classmethod
    def init_class(cls, config: Any, tokenizer: Any, processor: Any, **kwargs: Any) -> None:
        """Where loops for verl 0.6 set up what all their instances share."""
        cls._class_initialized = True

    @abc.abstractmethod
    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        """`kwargs` are the row's columns, with its messages in `raw_prompt`."""

    async def process_multi_modal_info(self, messages: Messages) -> dict[str, Any]:
        """The messages' PIL images under `images`, if they have any."""
        if all(modality_of(part) in (None, "text") for part in parts_in(messages)):
            return {}
        find = self.server_manager.images.in_messages
        return {"images": await asyncio.to_thread(find, messages, self.processor)}

    process_vision_info = process_multi_modal_info

    async def apply_chat_template(
        self,
        messages: Messages,
        tools: Any = None,
        images: Any = None,
        videos: Any = None,
        remove_system_prompt: bool = False,
        **media: Any,
    ) -> list[int]:
        rendered = self._render(messages, tools, is_whole=not remove_system_prompt)
        images = await self._images(messages, images=images, videos=videos, **media)
        ids = await self._encode_with(rendered, images)
        return ids[len(self._implied_system_prompt()) :] if remove_system_prompt else ids

    async def ct_build_initial_tokens(
        self, messages: Messages, tools: Any = None, **media: Any
    ) -> list[int]:
        images = await self._images(messages, **media)
        ids = await self._encode_with(self._render(messages, tools, is_whole=True), images)
        # An image is never cut, so the driver refuses such a prompt if it is too long.
        return ids if images else ids[-self.rollout_config.prompt_length :]

    async def ct_merge_assistant_token(
        self,
        runtime_token_ids: list[int],
        assistant_token_ids: list[int],
        response_mask: list[int],
        response_logprobs: list[float] | None = None,
        assistant_logprobs: list[float] | None = None,
    ) -> Merged:
        count = len(assistant_token_ids)
        merged = MergeResult([*runtime_token_ids, *assistant_token_ids], count, "assistant")
        if response_logprobs is not None:
            response_logprobs = [*response_logprobs, *(assistant_logprobs or [0.0] * count)]
        return merged, [*response_mask, *[1] * count], response_logprobs

    async def ct_merge_context_msg(
        self,
        previous_messages: Messages,
        updated_messages: Messages,
        runtime_token_ids: list[int],
        response_mask: list[int],
        response_logprobs: list[float] | None = None,
        tools: Any = None,
        **media: Any,
    ) -> Merged:
        """Appends all that the template puts between the model's last turn and its next.

        The driver has `Tokenizer::turn_suffix`, but a loop may change its own tokenizer.
        """
        added = updated_messages[len(previous_messages) :]
        calls = previous_messages[-1].get("tool_calls") if previous_messages else None
        images, last = await self._images(added, **media), runtime_token_ids[-1] if calls else 0
        ids = await self._after_calls(calls, added, images, tools, last) if calls else None
        if ids is None:
            said = {"role": "assistant", "content": _SAID}
            rendered = self._render([_QUESTION, said, *added], tools)
            ids = await self._encode_with(rendered.partition(_SAID)[2], images)
            if ids[:1] == runtime_token_ids[-1:] and ids[0] in self.tokenizer.added_tokens_decoder:
                del ids[0]  # The model has ended its turn itself.
        merged = MergeResult([*runtime_token_ids, *ids], len(ids), "context")
        if response_logprobs is not None:
            response_logprobs = [*response_logprobs, *[0.0] * len(ids)]
        return merged, [*response_mask, *[0] * len(ids)], response_logprobs

    async def _after_calls(
        self, calls: Any, added: Messages, images: list[Any], tools: Any, last: int
    ) -> list[int] | None:
        """What follows the stop token `last` after `calls`. Many templates need a result's call."""
        if last not in self.tokenizer.added_tokens_decoder:
            return None
        probed = []
        for call in calls:
            function, arguments = call.get("function", call), {"x": _SAID}
            is_text = isinstance(function.get("arguments"), str)
            function = {**function, "arguments": json.dumps(arguments) if is_text else arguments}
            probed.append({**call, "function": function})
        said: Messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": probed}]
        closed = self._render(said, tools, prompt=False)
        if _SAID not in closed:
            return None
        ids = await self._encode_with(
            self._render(said + added, tools).rpartition(_SAID)[2], images
        )
        own = ids[: len(self._encode(closed.rpartition(_SAID)[2])) + 1]
        return ids[own.index(last) + 1 :] if last in own else None

    def _implied_system_prompt(self) -> list[int]:
        """What the template writes before a first message that is not the system's."""
        user = {"role": "user", "content": ""}
        one, two = (self._encode(self._render([user] * n, prompt=False)) for n in (1, 2))
        return one[: 2 * len(one) - len(two)]

    @functools.cached_property
    def _markers(self) -> Markers:
        return Markers(self.tokenizer)

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether the template prints a message's words only from a list of parts, as SmolVLM's."""
        probe = [{"role": "user", "content": _SAID}]
        render = functools.partial(self.tokenizer.apply_chat_template, tokenize=False)
        return self.processor is not None and _SAID not in render(probe)

    async def _images(self, messages: Messages, **media: Any) -> list[Any]:
        """Those that the loop has passed, or else those in the messages."""
        if (images := images_of(media)) is None:
            images = (await self.process_multi_modal_info(messages)).get("images", [])
        return list(images)

    def _render(
        self, messages: Messages, tools: Any = None, prompt: bool = True, is_whole: bool = False
    ) -> str:
        """The text is for `_encode`. Only a whole conversation can hold the row's own messages."""
        own = getattr(self.server_manager, "prompt", []) if is_whole else []
        messages = [self._markers.escape_message(message, own) for message in messages]
        if self._needs_parts:
            messages = [_in_parts(message) for message in messages]
        options = {**self.apply_chat_template_kwargs, "tokenize": False}
        continues = options.pop("continue_final_message", False) and prompt
        if continues and messages[-1]["role"] == "assistant":
            options["continue_final_message"], prompt = True, False
        options |= {"tools": self._markers.escape(tools), "add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(messages, **options))

    def _encode(self, text: str) -> list[int]:
        return self._markers.encode(text)

    async def _encode_with(self, text: str, images: list[Any]) -> list[int]:
        if images:
            text = await asyncio.to_thread(expand, text, images, self.processor)
        return self._encode(text)


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    words = message.get("content")
    parts = [{"type": "text", "text": words}]
    return message | {"content": parts} if isinstance(words, str) else message
