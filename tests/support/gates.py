"""Plug-ins that are slow until a file appears in the working folder. ferl loads this file."""

import asyncio
import time
import zlib
from pathlib import Path

from verl.interactions.base import BaseInteraction
from verl.tools.function_tool import function_tool


async def wait_for(path: str, patience: float | None = None) -> None:
    deadline = time.monotonic() + (patience or float("inf"))
    while not Path(path).exists() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


def noise(*values) -> float:
    return zlib.crc32(repr(values).encode()) % 1000 / 1000


async def compute_score(solution_str, ground_truth, extra_info, **_):
    """Leaves the file `scored-ROW`. A row's `extra_info` says what it waits for first."""
    if path := extra_info.get("waits_for"):
        await wait_for(path, extra_info.get("patience"))
    Path(f"scored-{ground_truth}").touch()
    return noise(solution_str, ground_truth)


async def outlast_the_first_step() -> None:
    """The run's first caller waits for the first checkpoint, and all others return at once."""
    try:
        Path("first-call").touch(exist_ok=False)
    except FileExistsError:
        return
    await wait_for("run/global_step_1")


@function_tool
async def add(a: int, b: int):
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    await outlast_the_first_step()
    return f"The sum is {a + b}."


class Latecomer(BaseInteraction):
    """Ends each episode after one turn. Where the row `is_late`, it first waits for `go`."""

    async def generate_response(self, instance_id, messages, is_late, **kwargs):
        if is_late:
            Path("waiting").touch()
            await wait_for("go")
        return True, "", 0.0, {}


async def streamer(row, base_url):
    """Two streamed turns on the `openai` client. It reports what it was sent."""
    import openai

    messages, replies = [{"role": "user", "content": row["question"]}], []
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0) as client:
        for _ in range(2):
            stream = await client.chat.completions.create(
                model="m", messages=messages, max_tokens=24, stream=True
            )
            replies.append("".join([it.choices[0].delta.content or "" async for it in stream]))
            messages += [{"role": "assistant", "content": replies[-1]}]
            messages += [{"role": "user", "content": "Go on."}]
            await outlast_the_first_step()
    return {"score": noise(replies), "replies": replies}
