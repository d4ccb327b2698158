"""What verl's custom agent loops are given, and what they give back."""

import asyncio
import importlib
import itertools
import json
import operator
import os
import reprlib
from collections.abc import Mapping
from datetime import datetime
from types import ModuleType, SimpleNamespace
from typing import Any

from ..._errors import FerlError
from ..._values import Config
from .. import results
from ..channel import Channel
from ..loading import RefusalError
from .clock import InvalidError, call_user
from .loop_images import LoopImages, images_of


class Server:
    """A loop's `server_manager`: samples from the policy, by way of the driver."""

    def __init__(self, channel: Channel, call: int) -> None:
        self._channel = channel
        self._call = call
        self.prompt: list[Any] = []
        """The row's own messages, whose text may spell special tokens."""
        self.images = LoopImages({})
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    async def generate(
        self, request_id: Any, prompt_ids: Any, sampling_params: Any, **options: Any
    ) -> Any:
        images, keys = await self.describe_images(options)
        number, loop = next(self._numbers), asyncio.get_running_loop()
        request = {
            "request_id": number,
            "prompt_ids": _token_ids("prompt_ids", prompt_ids),
            "sampling_params": results.plain(dict(sampling_params)),
            "images": images,
        }
        self._waiting[number] = loop.create_future()
        # Outside this task, where a time limit could cut the message short.
        loop.call_soon(self._channel.send, {"callback": {"id": self._call, "request": request}})
        try:
            reply = await self._waiting[number]
        finally:
            del self._waiting[number]
        if "Err" in reply:
            raise ValueError(reply["Err"])
        output = reply["Ok"]
        if keys:
            self.images.remember(keys, output["digests"])
        return importlib.import_module("verl.workers.rollout.replica").TokenOutput(
            token_ids=output["token_ids"],
            log_probs=output["log_probs"],
            stop_reason="completed",
            extra_fields={"finish_reason": "length" if output["is_cut_off"] else "stop"},
        )

    async def describe_images(self, media: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        images = images_of(media)
        return ([], []) if images is None else await call_user(self.images.describe, images)

    def deliver(self, number: int, reply: Any) -> None:
        if (waiting := self._waiting.get(number)) and not waiting.done():
            waiting.set_result(reply)


def arguments(base: ModuleType, setup: dict[str, Any], tools: list[Any]) -> dict[str, Any]:
    """What verl passes to a loop's constructor, but for its `server_manager`."""
    config = _verl_config(setup["settings"])
    for_template = config.data.apply_chat_template_kwargs
    for_template.update(setup["template_arguments"])
    if date := setup["template_date"]:
        for_template["strftime_now"] = datetime.fromisoformat(date).strftime
    folder = setup["tokenizer_folder"]
    template = config.actor_rollout_ref.model.get("custom_chat_template")
    processor = setup["vision"] and _processor(setup["vision"])
    tokenizer = _tokenizer(folder, template or (processor and processor.chat_template))
    # For `ToolParser`, which is given nothing but the tokenizer.
    tokenizer.apply_chat_template_kwargs = dict(for_template)
    wrap_tools = getattr(base, "ToolListWrap", SimpleNamespace)
    wrap_config = getattr(base, "DictConfigWrap", SimpleNamespace)
    return {
        "trainer_config": wrap_config(config=config),
        "tokenizer": tokenizer,
        "processor": processor,
        "hf_model_type": _model_type(folder),
        "dataset_cls": importlib.import_module("verl.utils.dataset.rl_dataset").RLHFDataset,
        "data_config": wrap_config(config=config.data),
        "tools": wrap_tools(tools=tools),
    }


def _verl_config(settings: dict[str, Any]) -> Config:
    config = Config(settings)
    config.actor_rollout_ref = Config({})
    for section in ("model", "actor", "rollout"):
        config.actor_rollout_ref[section] = config.pop(section)
    rollout = config.actor_rollout_ref.rollout
    derived = {
        "name": "ferl",
        "mode": "async",
        "prompt_length": config.data.max_prompt_length,
        "response_length": config.data.max_response_length,
        "max_model_len": config.data.max_prompt_length + config.data.max_response_length,
        "top_k": -1,
        "calculate_log_probs": True,
        "full_determinism": False,
    }
    rollout.update({key: value for key, value in derived.items() if rollout.get(key) is None})
    return config


def _tokenizer(folder: str, chat_template: str | None) -> Any:
    try:
        import transformers
    except ImportError:
        cause = "a custom loop is given a tokenizer, which comes from transformers"
        subject = "rollout.agent.agent_loop_config_path"
        raise RefusalError(subject, cause, "run pip install transformers") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if chat_template:
        tokenizer.chat_template = chat_template
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _processor(vision: dict[str, Any]) -> Any:
    from ..._media.loading import load_processor

    files = {name: text.encode() for name, text in vision["processor_files"].items()}
    try:
        return load_processor(vision["model"], files, [])
    except FerlError:  # A run on text needs none, and the driver refuses an image with the cause.
        return None


def _model_type(folder: str) -> Any:
    if not os.path.exists(path := os.path.join(folder, "config.json")):
        return None
    with open(path, "rb") as file:
        return json.load(file).get("model_type")


async def describe_output(output: Any, server: Server) -> dict[str, Any]:
    if not hasattr(output, "response_mask"):
        raise InvalidError(f"run returned {reprlib.repr(output)}, not an AgentLoopOutput")
    response = _token_ids("response_ids", output.response_ids)
    if len(output.response_mask) != len(response):
        lengths = f"{len(output.response_mask)} entries for {len(response)} response_ids"
        raise InvalidError(f"response_mask has {lengths}")
    score = None if output.reward_score is None else results.finite_number(output.reward_score)
    if score is None and output.reward_score is not None:
        raise InvalidError(f"reward_score is {output.reward_score}, not a finite number")
    images, _ = await server.describe_images(getattr(output, "multi_modal_data", None) or {})
    return {
        "images": images,
        "prompt_ids": _token_ids("prompt_ids", output.prompt_ids),
        "response_ids": response,
        "response_mask": [bool(flag) for flag in output.response_mask],
        "reward_score": score,
        "num_turns": max(int(output.num_turns), 0),
        "extra_fields": results.plain(dict(output.extra_fields)),
    }


def _token_ids(name: str, given: Any) -> list[int]:
    try:
        ids = [operator.index(token) for token in given]
        if all(0 <= token < 2**32 for token in ids):
            return ids
    except TypeError:
        pass
    # transformers 5's `apply_chat_template` returns a dict unless it is told not to.
    hint = "; take its `input_ids`" if hasattr(given, "keys") else ""
    raise InvalidError(f"{name} is {reprlib.repr(given)}, not a list of token ids{hint}")
