"""Serves one reward function over the socket on standard input, one JSON message a line.

Its requests are defined in `crates/reward/src/protocol.rs`, and every kind of host's replies in
`crates/plugins/src/protocol.rs`.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import sources
from .calling import Caller
from .channel import Channel
from .isolation import tasks
from .loading import RefusalError, load_function
from .startup import become_host, separate_calls


async def serve_concurrently(channel: Channel, caller: Caller) -> None:
    async def answer(request: dict[str, Any]) -> None:
        channel.send(await caller.score_async(request))

    loop = asyncio.get_running_loop()
    loop.set_task_factory(tasks.make_task)
    separate_calls()
    running: set[asyncio.Task[None]] = set()  # The loop holds tasks only weakly.
    # Not the loop's own executor, which the user's function may fill.
    with ThreadPoolExecutor(1) as reader:
        while request := await loop.run_in_executor(reader, channel.receive):
            task = loop.create_task(answer(request))
            running.add(task)
            task.add_done_callback(running.discard)


def main() -> None:
    channel = become_host()
    if (setup := channel.receive()) is None:
        return
    try:
        caller = Caller(load_function(**setup["target"]))
        channel.send(caller.set_up(setup))
    except RefusalError as refusal:
        channel.send(refusal.reply())
        return

    sources.finish_loading()
    if caller.is_async:
        asyncio.run(serve_concurrently(channel, caller))
    else:
        while request := channel.receive():
            channel.send(caller.score(request))


if __name__ == "__main__":
    main()
