"""The tools of MCP servers, through the protocol's own SDK."""

import asyncio
import contextlib
import contextvars
import json
import shlex
import time
from collections.abc import AsyncIterator
from typing import Any

from ..._errors import describe
from ..loading import RefusalError, provide_removed_verl
from . import secrets
from .clock import LostError, ToolError
from .files import import_named, read_text
from .mcp_results import is_image, parts_of, text_of, texts_and_images
from .tools import Tool, from_instance, parse_schema

# Long enough for `npx` or `uvx` to fetch a server.
_START_LIMIT_S = 120
_KEYS = ("command", "args", "env", "cwd", "url", "headers", "type", "tool_selected_list")


class Connection:
    """One server. It is connected again, and if need be started again, after it is lost."""

    def __init__(
        self, server: dict[str, Any], calls_a_second: float | None, reads_images: bool
    ) -> None:
        self.reads_images = reads_images
        """Whether the model does. If not, an image in a result is shown as `[image]`."""
        self._server = server
        self._interval_s = 1 / calls_a_second if calls_a_second else 0.0
        self._next_call_at = 0.0
        self._holder: asyncio.Task[None] | None = None
        self._client: asyncio.Future[Any] = asyncio.Future()
        self._is_over = asyncio.Event()

    async def list_tools(self) -> list[Any]:
        client = await self._connect()
        page = await client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> list[Any]:
        """The parts of the result."""
        import mcp

        now = time.monotonic()
        turn = max(now, self._next_call_at)
        self._next_call_at = turn + self._interval_s
        await asyncio.sleep(turn - now)
        client, is_over = await self._connect(), self._is_over
        try:
            result = await client.call_tool(name, arguments)
        except mcp.MCPError as error:
            if isinstance(error, mcp.ConnectionClosedError | mcp.SessionNotFoundError):
                is_over.set()
                raise LostError(f"the MCP server was lost: {error}") from None
            raise ToolError(f"MCP error: {error}") from None
        if result.is_error:
            raise ToolError(text_of(parts_of(result)) or "the tool failed")
        return parts_of(result)

    async def close(self) -> None:
        self._is_over.set()
        if self._holder:
            if not self._client.done():
                self._holder.cancel()
            await asyncio.wait([self._holder])

    async def _connect(self) -> Any:
        if self._holder is None or self._is_over.is_set():
            self._client, self._is_over = asyncio.Future(), asyncio.Event()
            holding = self._hold(self._client, self._is_over)
            # In an empty context: the connection outlives the call that needs it first.
            self._holder = contextvars.Context().run(asyncio.create_task, holding)
        return await asyncio.shield(self._client)

    async def _hold(self, connected: asyncio.Future[Any], is_over: asyncio.Event) -> None:
        """The SDK wants one task to open a connection and to close it."""
        try:
            async with _open(self._server) as client:
                connected.set_result(client)
                await is_over.wait()
        except Exception as error:
            if not connected.done():
                connected.set_exception(ToolError(f"no connection: {describe(_first(error))}"))
        finally:
            is_over.set()


@contextlib.asynccontextmanager
async def _open(server: dict[str, Any]) -> AsyncIterator[Any]:
    import httpx2
    import mcp
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    headers = _texts(server.get("headers"))
    if "auth_token" in server:
        headers["Authorization"] = f"Bearer {server['auth_token']}"
    async with contextlib.AsyncExitStack() as stack:
        transport: Any
        if "command" in server:
            transport = mcp.StdioServerParameters(
                command=server["command"],
                args=[str(argument) for argument in server.get("args") or ()],
                env=_texts(server.get("env")),
                cwd=server.get("cwd"),
            )
        # verl takes a server with a token to speak the older transport.
        elif (
            server.get("type", "sse" if "auth_token" in server else server.get("transport"))
            == "sse"
        ):
            transport = sse_client(server["url"], headers)
        else:
            # Each call has its own time limit.
            http = httpx2.AsyncClient(headers=headers, timeout=None)
            await stack.enter_async_context(http)
            transport = streamable_http_client(server["url"], http_client=http)
        yield await stack.enter_async_context(mcp.Client(transport))


async def mcp_tools(
    place: str, entry: dict[str, Any], opened: list[Connection], reads_images: bool
) -> list[Tool]:
    """The tools of an entry with an `mcp` section. Its connections are added to `opened`."""
    try:
        import mcp  # noqa: F401
    except ImportError:
        raise RefusalError(place, "MCP needs its SDK", "run pip install 'ferl[mcp]'") from None
    servers = _servers(place, entry["mcp"])
    selected, config = entry["mcp"].get("tool_selected_list"), entry.get("config") or {}
    offered = []
    for server in servers:
        opened.append(connection := Connection(server, config.get("rate_limit"), reads_images))
        offered += [(connection, tool) for tool in await _list(place, server, connection)]
    names = [tool.name for _, tool in offered]
    if missing := [name for name in selected or () if name not in names]:
        cause = f"no server has the tool `{missing[0]}`"
        raise RefusalError(place, cause, f"choose from: {', '.join(names)}")
    if not names:
        raise RefusalError(place, "its servers have no tools", "remove the entry")
    wanted = [pair for pair in offered if not selected or pair[1].name in selected]
    return [_tool(place, entry, connection, tool) for connection, tool in wanted]


def _servers(place: str, section: Any) -> list[dict[str, Any]]:
    if isinstance(section, dict) and (path := section.get("mcp_servers_config_path")):
        try:
            place, servers = path, list(json.loads(read_text(path))["mcpServers"].values())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            remedy = 'write {"mcpServers": {"NAME": {"command": ..., "args": [...]}}}'
            raise RefusalError(path, f"cannot read it: {describe(error)}", remedy) from None
    else:
        servers = [section]
        if isinstance(section, dict) and (unknown := [key for key in section if key not in _KEYS]):
            remedy = f"use {', '.join(_KEYS)}, or mcp_servers_config_path"
            raise RefusalError(place, f"`mcp` has an unknown key, `{unknown[0]}`", remedy)
    for server in servers:
        if not isinstance(server, dict) or ("command" in server) == ("url" in server):
            remedy = "write {command: PROGRAM, args: [...]} for stdio, or {url: ...} for HTTP"
            raise RefusalError(place, "an MCP server needs either `command` or `url`", remedy)
        secrets.note_server(server)
    return servers


async def _list(place: str, server: dict[str, Any], connection: Connection) -> list[Any]:
    try:
        return await asyncio.wait_for(connection.list_tools(), _START_LIMIT_S)
    except asyncio.TimeoutError:
        why = f"no answer within {_START_LIMIT_S} s"
    except Exception as error:
        why = str(error)
    if "url" in server:
        # A URL may hold a key.
        name = str(server["url"]).partition("?")[0].rpartition("@")[2]
        remedy = "check that the server runs, and its URL and headers"
    else:
        name = shlex.quote(str(server["command"]))
        remedy = "see its output above, and check that the command and its args run by themselves"
    raise RefusalError(place, f"cannot list the tools of the MCP server {name}: {why}", remedy)


def _tool(place: str, entry: dict[str, Any], connection: Connection, tool: Any) -> Tool:
    function = {"name": tool.name, "description": tool.description or ""}
    function["parameters"] = tool.input_schema
    schema = {"type": "function", "function": function}
    hints = tool.annotations
    is_hinted = bool(hints and (hints.idempotent_hint or hints.read_only_hint))
    is_idempotent = (entry.get("config") or {}).get("idempotent", is_hinted) is True
    if "class_name" not in entry:

        async def call(arguments: dict[str, Any], data: Any) -> tuple[Any, None]:
            parts = await connection.call(tool.name, arguments)
            has_images = connection.reads_images and any(map(is_image, parts))
            return texts_and_images(parts) if has_images else text_of(parts), None

        return Tool(schema, call, None, is_idempotent)

    function["parameters"] = {"required": []} | tool.input_schema
    function["strict"] = False
    provide_removed_verl("verl.tools")
    make = import_named(place, entry["class_name"])
    instance = make(config=entry.get("config") or {}, tool_schema=parse_schema(place, schema))
    instance.connection = connection
    return from_instance(instance)._replace(is_idempotent=is_idempotent)


def _texts(values: dict[str, Any] | None) -> dict[str, str]:
    return {key: str(value) for key, value in (values or {}).items()}


def _first(error: BaseException) -> BaseException:
    """The SDK wraps an error in a group for each task that it passes through."""
    return _first(error.exceptions[0]) if hasattr(error, "exceptions") else error
