"""What one episode keeps in a host, and the calls that the driver can make on it."""

import copy
import functools
import inspect
import reprlib
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import results
from ..isolation.scope import EpisodeState
from .catalogue import Catalogue
from .clock import InvalidError, Threads, call_user, invoke
from .loop_images import LoopImages
from .loops import Server, describe_output
from .media import content_of, is_content
from .shown import Shown
from .tools import as_content

Messages = list[dict[str, Any]]


@dataclass
class AgentData:
    """The part of verl's `AgentData` that a tool can use."""

    request_id: str
    tools_kwargs: dict[str, Any]
    interaction_kwargs: dict[str, Any]
    messages: Messages = field(default_factory=list)
    extra_fields: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    tool_rewards: list[float] = field(default_factory=list)
    turn_scores: list[float] = field(default_factory=list)
    assistant_turns: int = 0
    image_data: list[Any] | None = None
    video_data: list[Any] | None = None
    audio_data: None = None


class Episode:
    """Each async public method is a variant of `Method` in `rollout/src/hosts/protocol.rs`."""

    def __init__(self, catalogue: Catalogue, row: dict[str, Any], seed: int | None) -> None:
        self.state = EpisodeState(None if seed is None else seed % 2**32)
        self.shown = Shown(catalogue.image_key)
        self._catalogue = catalogue
        self._row = row
        self._data = AgentData(
            uuid.uuid4().hex, row.get("tools_kwargs") or {}, row.get("interaction_kwargs") or {}
        )
        self._messages: Messages = []
        self._interaction: Any = None
        self._environment: Any = None
        # One thread for all of an environment's methods: SQLite, for one, insists on it.
        self._thread = Threads(1, "ferl-environment")

    def extend(self, messages: Messages) -> None:
        """Appends to the conversation. The driver sends each message once."""
        left_of_prompt = max(0, len(self._row.get("raw_prompt") or ()) - len(self._messages))
        since_prompt = messages[left_of_prompt:]
        self._data.assistant_turns += sum(turn["role"] == "assistant" for turn in since_prompt)
        self._messages += messages

    async def tool(self, name: str, arguments: dict[str, Any], messages: int) -> results.Outcome:
        tool, data = _named(self._catalogue.tools, "tool", name), self._data
        if tool.sees_messages:
            data.tools_kwargs = await self.shown.in_cell(data.tools_kwargs)
            data.image_data, data.video_data = await self.shown.for_tools(self._messages[:messages])
            data.messages = await self.shown.in_messages(self._messages[:messages])
        response, reward = await tool.call(arguments, data)
        content = await content_of(as_content(response, bool(self._catalogue.image_key)))
        if reward is not None:
            reward = _number(reward, f"the tool {name}")
            data.tool_rewards.append(reward)
        fields = results.plain(data.extra_fields)
        return {"Ok": {"content": content, "reward": reward, "extra_fields": fields}}

    async def interact(self, name: str, messages: int) -> results.Outcome:
        instance, kwargs = self._data.request_id, self._data.interaction_kwargs
        if self._interaction is None:
            interaction = _named(self._catalogue.interactions, "interaction", name)
            await call_user(interaction.start_interaction, instance, **kwargs)
            self._interaction = interaction
        seen = await self.shown.in_messages(self._messages[:messages])
        match await call_user(self._interaction.generate_response, instance, seen, **kwargs):
            case (done, said, score, info) if said is None or is_content(said):
                score = _number(0.0 if score is None else score, "generate_response")
                self._data.turn_scores.append(score)
                return await _turn("" if said is None else said, score, done, info)
            case other:
                raise _unusable("generate_response", other, "(stop, text, score, data)")

    async def reset(self, agent: str, seed: int) -> results.Outcome:
        _, make, is_vagen = _named(self._catalogue.agents, "agent", agent)
        seed %= 2**32  # NumPy's global generator takes no larger one.
        # The samples of a group start alike, even if the environment ignores its seed.
        self.state.seed, self.state.generators = seed, {}

        def construct() -> None:
            self._environment = make()

        await invoke(construct, inspect.iscoroutinefunction(make.func.reset), self._thread)
        row = await self.shown.in_row(self._row)
        match await self._in_environment("reset", seed=seed, options=row):
            case seen if is_content(seen):
                return await self._start(seen, {}, is_vagen)
            case (seen, info) if is_content(seen):
                return await self._start(seen, info if is_vagen else {}, is_vagen)
            case other:
                raise _unusable("reset", other, "text or images, or (those, info)")

    async def step(self, action: str) -> results.Outcome:
        match await self._in_environment("step", action):
            case (seen, reward, terminated, truncated, info) if is_content(seen):
                return await _turn(seen, _number(reward, "step"), terminated or truncated, info)
            case other:
                expected = "(text or images, reward, terminated, truncated, info)"
                raise _unusable("step", other, expected)

    async def final_reward(self) -> results.Outcome:
        return {"Ok": _number(await self._in_environment("final_reward"), "final_reward")}

    async def run_function(self, agent: str, base_url: str) -> results.Outcome:
        function = _named(self._catalogue.agents, "agent", agent).target
        row = self.shown.in_row_for_openai(self._row)
        return results.outcome(await call_user(function, row, base_url))

    async def run_loop(
        self, agent: str, sampling_params: dict[str, Any], server: Server
    ) -> results.Outcome:
        row = await self.shown.in_row(self._row)
        if self.shown.items:
            server.images = await call_user(LoopImages, self.shown.items)
        server.prompt = copy.deepcopy(row.get("raw_prompt") or [])
        loop = _named(self._catalogue.agents, "agent", agent).target(server_manager=server)
        output = await call_user(loop.run, sampling_params, **row)
        return {"Ok": await describe_output(output, server)}

    async def end(self) -> results.Outcome:
        try:
            if hasattr(self._interaction, "finalize_interaction"):
                await call_user(self._interaction.finalize_interaction, self._data.request_id)
            if hasattr(self._environment, "close"):
                await self._in_environment("close")
        finally:
            self._thread.shutdown(wait=False)
        return {"Ok": None}

    async def _start(self, seen: Any, info: Mapping[str, Any], is_vagen: bool) -> results.Outcome:
        start = {
            "content": await content_of(seen),
            "system_prompt": await content_of(info.get("system_prompt") or ""),
            "max_turn_length": results.plain(info.get("max_turn_length")),
            "is_vagen": is_vagen,
        }
        return {"Ok": start}

    async def _in_environment(self, name: str, *arguments: Any, **options: Any) -> Any:
        method = getattr(self._environment, name)
        work = functools.partial(method, *arguments, **options)
        return await invoke(work, inspect.iscoroutinefunction(method), self._thread)


def _named(things: Mapping[str, Any], kind: str, name: str) -> Any:
    if name not in things:
        raise InvalidError(f"there is no {kind} `{name}`; there are: {', '.join(things) or 'none'}")
    return things[name]


async def _turn(seen: Any, reward: float, done: object, info: object) -> results.Outcome:
    # The model never sees the last observation, so its images are not read.
    content = "" if done and not isinstance(seen, str) else await content_of(seen)
    fields = results.plain(info) if isinstance(info, Mapping) else {}
    return {"Ok": {"content": content, "reward": reward, "done": bool(done), "info": fields}}


def _number(reward: object, source: str) -> float:
    if (number := results.finite_number(reward)) is None:
        raise InvalidError(f"{source} gave the reward {reprlib.repr(reward)}, not a finite number")
    return number


def _unusable(method: str, returned: object, expected: str) -> InvalidError:
    return InvalidError(f"{method} returned {reprlib.repr(returned)}, not {expected}")
