"""Loads every plug-in that the settings name, and gathers what is wrong with them."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._values import Config
from ..isolation import forks
from ..loading import RefusalError, explain, provide_removed_verl
from . import loops, secrets, tools
from .files import import_named, read_entries
from .mcp_servers import Connection, mcp_tools

_BUILT_IN_LOOPS = ("single_turn_agent", "tool_agent")
# What VAGEN's `agent.yaml` files name as `gym_agent`.
_VAGEN_LOOPS = (
    "vagen.agent_loop.gym_agent_loop.GymAgentLoop",
    "vagen.agent_loop.gym_agent_loop_no_concat.GymAgentLoop",
)


class Agent(NamedTuple):
    kind: str
    """`loop`, `environment` or `function`."""
    target: functools.partial[Any]
    """The class or function, with the arguments that the settings give it."""
    is_vagen: bool = False


class Catalogue:
    def __init__(self, setup: dict[str, Any]) -> None:
        self._setup = setup
        self._problems: list[dict[str, str]] = []
        self._connections: list[Connection] = []
        self.tools: dict[str, tools.Tool] = {}
        self.interactions: dict[str, Any] = {}
        self.agents: dict[str, Agent] = {}
        self.image_key = setup["vision"] and setup["settings"]["data"]["image_key"]
        """The rows' column of images. `None` if the model reads only text."""
        self._image_placeholder: int | None = None

    async def load(self) -> list[dict[str, str]]:
        """Loads every plug-in, and returns the problems that it found."""
        setup = self._setup
        if setup["plays_vagen"]:
            self._add_gym_agent(setup["settings"])
        for place, entry in self._entries("tool_config_path", "tools", tools.EXAMPLE):
            with self._reporting(place):
                if "mcp" in entry:
                    found = await mcp_tools(place, entry, self._connections, bool(self.image_key))
                    self._add_tools(place, found)
                else:
                    self._add_tools(place, [tools.class_tool(place, entry)])
        if path := setup["function_tool_path"]:
            with self._reporting(path):
                self._add_tools(path, tools.function_tools(path))

        example = "interaction: [{name: NAME, class_name: package.module.Class, config: {}}]"
        for place, entry in self._entries("interaction_config_path", "interaction", example):
            with self._reporting(place):
                self._add_interaction(place, entry)

        example = "[{name: NAME, _target_: package.module.Class}]"
        for place, entry in self._entries("agent_loop_config_path", None, example):
            with self._reporting(place):
                _require(place, entry, "name", "_target_")
                if not (setup["plays_vagen"] and entry["_target_"] in _VAGEN_LOOPS):
                    self._add_agent(place, entry["name"], entry.pop("_target_"), entry)
        for kind in ("environment", "function"):
            if setup[kind]:
                with self._reporting(key := f"rollout.agent.{kind}"):
                    self._add_agent(key, kind, setup[kind], setup["kwargs"], kind)
        self._add_registered_loops()
        return [
            {part: secrets.hide(text) for part, text in problem.items()}
            for problem in self._problems
        ]

    def describe(self) -> dict[str, Any]:
        return {
            "tools": [tool.schema for tool in self.tools.values()],
            "seeing_tools": [name for name, tool in self.tools.items() if tool.sees_messages],
            "interactions": list(self.interactions),
            "agents": [(name, agent.kind) for name, agent in self.agents.items()],
            "image_placeholder": self._image_placeholder,
            "idempotent": {
                "tools": [name for name, tool in self.tools.items() if tool.is_idempotent],
                "interactions": [
                    name for name, user in self.interactions.items() if tools.is_idempotent(user)
                ],
                "environments": [
                    name
                    for name, agent in self.agents.items()
                    if tools.is_idempotent(agent.target.func)
                ],
            },
        }

    async def close(self) -> None:
        for connection in self._connections:
            await connection.close()

    @contextlib.contextmanager
    def _reporting(self, place: str) -> Iterator[None]:
        try:
            with forks.ending_children():
                yield
        except RefusalError as refusal:
            self._problems.append(refusal.problem)
        except BaseException as error:
            self._problems.append(explain(place, "cannot load it", error).problem)

    def _entries(
        self, setting: str, key: str | None, example: str
    ) -> list[tuple[str, dict[str, Any]]]:
        if path := self._setup[setting]:
            with self._reporting(path):
                entries = enumerate(read_entries(path, key, example), 1)
                return [(f"{path}, entry {number}", entry) for number, entry in entries]
        return []

    def _add_tools(self, place: str, found: list[tools.Tool]) -> None:
        for tool in found:
            _add(place, self.tools, tool.schema["function"]["name"], tool)

    def _add_interaction(self, place: str, entry: dict[str, Any]) -> None:
        _require(place, entry, "class_name")
        provide_removed_verl("verl")
        make = import_named(place, entry["class_name"])
        name = str(entry.get("name") or make.__name__.removesuffix("Interaction").lower())
        interaction = make(config=(entry.get("config") or {}) | {"name": name})
        for method in ("start_interaction", "generate_response"):
            if not hasattr(interaction, method):
                remedy = "derive it from verl.interactions.base.BaseInteraction"
                raise RefusalError(place, f"{make.__name__} has no method `{method}`", remedy)
        _add(place, self.interactions, name, interaction)

    def _add_agent(
        self, place: str, name: str, named: str, kwargs: dict[str, Any], wanted: str | None = None
    ) -> None:
        target = import_named(place, named)
        kind = _kind(place, named, target)
        if wanted and kind != wanted:
            remedy = "name it in rollout.agent."
            remedy += "agent_loop_config_path" if kind == "loop" else kind
            raise RefusalError(place, f"{named} is of another kind: {kind}", remedy)
        if kind == "loop":
            kwargs = _instantiate(place, kwargs) | self._loop_arguments
        elif not wanted:
            kwargs = {key: value for key, value in kwargs.items() if key != "name"}
        if kind == "function":
            _check_call(place, target, "(row, base_url, **kwargs)", None, None, **kwargs)
        elif kind == "environment":
            _check_call(place, target, "(**kwargs)", **kwargs)
            _check_call(place, target.reset, "(self, seed, options)", None, seed=0, options={})
            _check_call(place, target.step, "(self, action)", None, "")
        _add(place, self.agents, str(name), Agent(kind, functools.partial(target, **kwargs)))

    def _add_gym_agent(self, settings: dict[str, Any]) -> None:
        from ..._vagen import agent, registry  # Other runs start without these.

        registry.provide_vagen(settings["env_registry"])
        target = functools.partial(
            agent.GymAgent,
            max_turns=settings["rollout"]["multi_turn"]["max_assistant_turns"],
            ends_on_success=settings["trainer"]["concat_multi_turn"],
        )
        self.agents["gym_agent"] = Agent("environment", target, is_vagen=True)

    def _add_registered_loops(self) -> None:
        """Adds the agent loops that `@register` has named in the modules loaded so far."""
        module = sys.modules.get("verl.experimental.agent_loop.agent_loop")
        for name, entry in dict(getattr(module, "_agent_loop_registry", {})).items():
            if name not in self.agents and name not in _BUILT_IN_LOOPS:
                with self._reporting(place := f'@register("{name}")'):
                    self._add_agent(place, name, entry["_target_"], {})

    @functools.cached_property
    def _loop_arguments(self) -> dict[str, Any]:
        base = importlib.import_module("verl.experimental.agent_loop.agent_loop")
        sources = [tool.source for tool in self.tools.values() if tool.source]
        arguments = loops.arguments(base, self._setup, sources)
        if processor := arguments["processor"]:
            token = str(processor.image_token)
            self._image_placeholder = processor.tokenizer.convert_tokens_to_ids(token)
        return arguments


def _kind(place: str, named: str, target: Any) -> str:
    if not inspect.isclass(target):
        return "function"
    if hasattr(target, "reset") and hasattr(target, "step"):
        return "environment"
    if hasattr(target, "run") and not inspect.isabstract(target):
        return "loop"
    remedy = "give an environment `reset` and `step`, or an agent loop `run`"
    raise RefusalError(place, f"{named} is neither an environment nor an agent loop", remedy)


def _instantiate(place: str, value: Any) -> Any:
    """Builds the mappings that have a `_target_`, as Hydra does with a loop's arguments."""
    if isinstance(value, list):
        return [_instantiate(place, item) for item in value]
    if not isinstance(value, dict):
        return value
    items = Config({key: _instantiate(place, item) for key, item in value.items()})
    return import_named(place, items.pop("_target_"))(**items) if "_target_" in items else items


def _check_call(place: str, target: Any, form: str, /, *arguments: Any, **options: Any) -> None:
    try:
        # A decorator may take other arguments than the function that it wraps.
        inspect.signature(target, follow_wrapped=False).bind(*arguments, **options)
    except ValueError:  # Some compiled functions have no signature.
        pass
    except TypeError as error:
        name = getattr(target, "__qualname__", target)
        remedy = f"it is called as {name}{form}"
        if "kwargs" in form:
            remedy += ", with rollout.agent.kwargs or the other keys of its entry"
        raise RefusalError(place, f"cannot call {name}: {error}", remedy) from None


def _require(place: str, entry: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if not entry.get(key):
            raise RefusalError(place, f"there is no `{key}`", "add it; docs/agents.md has examples")


def _add(place: str, things: dict[str, Any], name: str, thing: Any) -> None:
    if name in things:
        raise RefusalError(place, f"the name `{name}` is used twice", "rename one of the two")
    things[name] = thing
