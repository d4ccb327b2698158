"""verl's two kinds of tool, classes and functions, behind one call."""

import importlib
import json
import reprlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..loading import RefusalError
from .clock import InvalidError, call_user
from .files import import_named, load_once
from .media import Picture, has_media_parts, has_picture, refusal

EXAMPLE = "tools: [{class_name: package.module.Class, config: {type: native}, tool_schema: ...}]"


class Tool(NamedTuple):
    schema: dict[str, Any]
    """What the chat template is given."""
    call: Callable[[dict[str, Any], Any], Awaitable[tuple[Any, Any]]]
    """From the model's arguments and the episode's `AgentData` to a response and a reward."""
    source: Any
    """verl's object, if there is one, which custom loops are given."""
    is_idempotent: bool
    """Whether a call that may have taken effect can be made again."""
    sees_messages: bool = False
    """Whether it is given the `AgentData`, for which the episode's images must be decoded."""


def is_idempotent(plugin: Any) -> bool:
    """Reads `idempotent` from the entry's `config`, or else from the function or class."""
    config = getattr(plugin, "config", None)
    declared = config.get("idempotent") if isinstance(config, dict) else None
    return (getattr(plugin, "idempotent", None) if declared is None else declared) is True


def class_tool(place: str, entry: dict[str, Any]) -> Tool:
    config = entry.get("config") or {}
    if not entry.get("class_name"):
        raise RefusalError(place, "there is no `class_name` and no `mcp`", f"write {EXAMPLE}")
    if config.get("type", "native") != "native":
        remedy = "set it to `native`, or add an `mcp` section"
        raise RefusalError(place, f"config.type is `{config['type']}`", remedy)
    schema = entry.get("tool_schema") and parse_schema(place, entry["tool_schema"])
    tool = import_named(place, entry["class_name"])(config=config, tool_schema=schema)
    return from_instance(tool)


def parse_schema(place: str, schema: object) -> Any:
    import pydantic

    try:
        schemas = importlib.import_module("verl.tools.schemas")
        return schemas.OpenAIFunctionToolSchema.model_validate(schema)
    except pydantic.ValidationError as error:
        faults = [f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()]
        remedy = "give it a type and a function, with a name, a description and typed parameters"
        raise RefusalError(place, f"bad tool schema: {'; '.join(faults)}", remedy) from None


def from_instance(tool: Any) -> Tool:
    schema = _schema_of(tool)
    name = schema["function"]["name"]

    async def call(arguments: dict[str, Any], data: Any) -> tuple[Any, Any]:
        # Parquet fills the tools and keys that a row lacks with nulls.
        kwargs = (data.tools_kwargs.get(name) or {}).get("create_kwargs") or {}
        created = await call_user(tool.create, create_kwargs=kwargs)
        instance = created[0] if isinstance(created, tuple) else created  # Bare up to verl 0.4.
        try:
            returned = await call_user(tool.execute, instance, arguments, agent_data=data)
        finally:
            await call_user(tool.release, instance)
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            shown = reprlib.repr(returned)
            raise InvalidError(f"execute returned {shown}, not (response, reward, metrics)")
        return returned[0], returned[1]

    return Tool(schema, call, tool, is_idempotent(tool), sees_messages=True)


def function_tools(path: str) -> list[Tool]:
    registry = importlib.import_module("verl.tools.function_tool").FUNCTION_TOOL_REGISTRY
    load_once(path)
    if not registry:
        remedy = "put @function_tool, from verl.tools.function_tool, on each tool"
        raise RefusalError(path, "it defines no tool", remedy)
    return [_from_function(registry[name]) for name in sorted(registry)]


def _from_function(tool: Any) -> Tool:
    async def call(arguments: dict[str, Any], data: Any) -> tuple[Any, Any]:
        returned = await call_user(tool.fn, **arguments)
        parts = returned if isinstance(returned, tuple) else (returned,)
        if not 1 <= len(parts) <= 3:
            shown = reprlib.repr(returned)
            raise InvalidError(f"{tool.name} returned {shown}, not (response, reward, metrics)")
        return parts[0], parts[1] if len(parts) > 1 and parts[1] is not None else 0.0

    return Tool(_schema_of(tool), call, tool, is_idempotent(tool.fn))


def _schema_of(tool: Any) -> dict[str, Any]:
    return dict(tool.tool_schema.model_dump(mode="json", exclude_unset=True, exclude_none=True))


def as_content(response: Any, reads_images: bool) -> Any:
    """What the model is shown: text, a picture, or a list of texts and images."""
    if has_picture(response) or (reads_images and has_media_parts(response)):
        return response
    if isinstance(response, dict):
        return json.dumps(response, ensure_ascii=False)
    if not hasattr(response, "is_text_only"):
        return str(response)
    if response.video:
        raise refusal("video")
    images = [Picture(image) for image in response.image or ()]
    return [*images, response.text] if response.text else images
