"""Serves the driver's requests, which are defined in `crates/rollout/src/hosts/protocol.rs`."""

import asyncio
import contextlib
import os
import sys
import threading
from typing import Any

from .. import results, sources
from ..channel import Channel
from ..startup import become_host, separate_calls
from .catalogue import Catalogue
from .clock import Call, Clock
from .episode import Episode
from .loops import Server


class Host:
    def __init__(self, channel: Channel, catalogue: Catalogue) -> None:
        self._channel = channel
        self._catalogue = catalogue
        self._clock = Clock(channel)
        self._episodes: dict[int, Episode] = {}
        self._calls: dict[int, Call] = {}
        self._servers: dict[int, Server] = {}

    async def serve(self) -> None:
        """Serves until the driver has no more requests and the last episode has ended."""
        loop = asyncio.get_running_loop()
        closed = asyncio.Event()

        def read() -> None:
            with contextlib.suppress(OSError):
                while request := self._channel.receive():
                    loop.call_soon_threadsafe(self._take, request)
            loop.call_soon_threadsafe(closed.set)

        threading.Thread(target=read, name="ferl-reader", daemon=True).start()
        await closed.wait()
        await asyncio.gather(*(call.outcome for call in self._calls.values()))

    def _take(self, request: dict[str, Any]) -> None:
        match request:
            case {"begin": {"episode": episode, "row": row, "seed": seed}}:
                self._episodes[episode] = Episode(self._catalogue, row, seed)
            case {"extend": {"episode": episode, "messages": messages}}:
                self._episodes[episode].extend(messages)
            case {"files": {"episode": episode, "files": files}}:
                self._episodes[episode].shown.add(files)
            case {"call": {"id": number, "episode": episode, "limit_s": limit, "method": method}}:
                self._start(number, episode, limit, method)
            case {"cancel": number} if number in self._calls:
                self._calls[number].cancel()
            case {"pause": {"id": number, "is_paused": is_paused}} if number in self._calls:
                self._calls[number].is_paused = is_paused
            case {"generated": {"id": number, "request_id": request_id, "output": output}}:
                if number in self._servers:
                    self._servers[number].deliver(request_id, output)

    def _start(self, number: int, episode_id: int, limit_s: float, args: dict[str, Any]) -> None:
        episode = self._episodes[episode_id]
        method = args.pop("method_name")
        if method == "end":
            del self._episodes[episode_id]
        elif method == "run_loop":
            args["server"] = self._servers[number] = Server(self._channel, number)

        async def run() -> results.Outcome:
            self._channel.send({"begun": number})
            outcome: results.Outcome = await getattr(episode, method)(**args)
            return outcome

        def reply(outcome: asyncio.Future[results.Outcome]) -> None:
            del self._calls[number]
            self._servers.pop(number, None)
            if method == "end" and (failure := outcome.result().get("Err")):
                print(f"ferl: cannot end an episode: {failure['detail']}", file=sys.stderr)
            self._channel.send({"finished": {"id": number, "outcome": outcome.result()}})

        self._calls[number] = self._clock.start(number, limit_s, episode.state, run)
        self._calls[number].outcome.add_done_callback(reply)


async def host(channel: Channel) -> None:
    if (request := channel.receive()) is None:
        return
    catalogue = Catalogue(request["set_up"])
    try:
        if problems := await catalogue.load():
            channel.send({"refused": problems})
        else:
            sources.finish_loading()
            channel.send({"ready": catalogue.describe()})
            await Host(channel, catalogue).serve()
    finally:
        await catalogue.close()


def exempt_loopback_from_proxies() -> None:
    """HTTP clients would otherwise send an agent's calls to the policy through `http_proxy`."""
    exempt = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
    if exempt != "*":
        os.environ["no_proxy"] = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"


def main() -> None:
    channel = become_host()
    separate_calls()
    exempt_loopback_from_proxies()
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    hosting = loop.create_task(host(channel))
    while not hosting.done():
        # `sys.exit()` in a user's task stops the loop, but should fail only that task.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_until_complete(hosting)


if __name__ == "__main__":
    main()
