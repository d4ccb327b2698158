"""Tools, environments and agents as users write them. ferl loads this file as a plug-in."""

import asyncio
import json
import random
import zlib
from pathlib import Path

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput
from verl.interactions.base import BaseInteraction
from verl.tools.function_tool import function_tool


def noise(text: str) -> float:
    return zlib.crc32(text.encode()) % 1000 / 1000


@function_tool
async def add(a: int, b: int) -> str:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    await asyncio.sleep(random.uniform(0, 0.01))  # Episodes come back in another order each time.
    return f"The sum is {a + b}."


@function_tool
def divide(a: int, b: int) -> str:
    """Divides two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return str(a / b)


@function_tool
async def stall(seconds: int) -> str:
    """Takes its time.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "done"


def score_with_turns(solution_str, extra_info, **_):
    seen = {name: extra_info[name] for name in ("num_turns", "turn_scores", "tool_rewards")}
    return {"score": noise(solution_str), "seen": json.dumps(seen)}


class Doubter(BaseInteraction):
    async def generate_response(self, instance_id, messages, **kwargs):
        replies = sum(message["role"] == "assistant" for message in messages)
        return replies >= 3, "Are you sure?", replies / 10, {}


class Corridor:
    """Three steps, each with a reward that depends on the action."""

    def __init__(self, breaks=False):
        self.breaks = breaks

    def reset(self, *, seed, options):
        self.steps = 0
        return f"Room {seed}.", {}

    def step(self, action):
        if self.breaks:
            raise RuntimeError("the floor gave way")
        self.steps += 1
        return f"Step {self.steps}.", noise(action), self.steps == 3, False, {"steps": self.steps}


class TwoTurns(AgentLoopBase):
    stops = ()

    async def run(self, sampling_params, **row):
        prompt = self.tokenizer.encode(row["raw_prompt"][0]["content"], add_special_tokens=False)
        response, mask = [], []
        for between in ([], self.tokenizer.encode(" Again:", add_special_tokens=False)):
            output = await self.server_manager.generate(
                request_id="id",
                prompt_ids=prompt + response + between,
                sampling_params=sampling_params | {"stop": self.stops},
            )
            response += between + self.edit(output.token_ids)
            mask += [0] * len(between) + [1] * len(output.token_ids)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=mask,
            reward_score=noise(str(response)),
            num_turns=4,
            metrics=AgentLoopMetrics(),
        )

    def edit(self, ids):
        return ids


class Reversing(TwoTurns):
    def edit(self, ids):
        return ids[::-1]


class Interjecting(AgentLoopBase):
    """Ends the response with a token of its own, and marks it as the model's."""

    async def run(self, sampling_params, **row):
        prompt = self.tokenizer.encode(row["raw_prompt"][0]["content"], add_special_tokens=False)
        output = await self.server_manager.generate(
            "id", prompt_ids=prompt, sampling_params=sampling_params | {"max_tokens": 12}
        )
        response = [*output.token_ids, prompt[0]]
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=[1] * len(response),
            reward_score=noise(str(response)),
        )


class Stopping(TwoTurns):
    stops = "</tool_call><"


ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def connect(base_url):
    import openai

    return openai.AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0)


async def tool_user(row, base_url, log, stream=False):
    """The loop from any tutorial on the `openai` client. It logs the usage of each call."""
    messages, usage = [{"role": "user", "content": row["question"]}], []
    async with connect(base_url) as client:
        for _ in range(4):
            ask = {"model": "gpt-4o", "messages": messages, "tools": [ADD], "temperature": 0}
            if stream:
                options = {"include_usage": True}
                async with client.chat.completions.stream(**ask, stream_options=options) as events:
                    await events.until_done()
                    reply = events.current_completion_snapshot
            else:
                reply = await client.chat.completions.create(**ask, max_tokens=100_000)
            usage.append([reply.usage.prompt_tokens, reply.usage.completion_tokens])
            message = reply.choices[0].message
            messages.append(message.model_dump(exclude_none=True))
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                total = sum(json.loads(call.function.arguments).values())
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
    with Path(log).open("a") as file:
        file.write(json.dumps(usage) + "\n")
    return {"score": noise(str(usage)), "usage": json.dumps(usage)}


async def committee(row, base_url):
    """Calls that do not extend one another: two drafts, then a verdict that a stop string ends."""
    async with connect(base_url) as client:
        question = [{"role": "user", "content": row["question"]}]
        drafts = await client.chat.completions.create(
            model="m", messages=question, n=2, max_tokens=8
        )
        texts = [choice.message.content for choice in drafts.choices]
        verdict = await client.completions.create(
            model="m", prompt=f"Choose from {texts}:", stop=list("aeiou<"), max_tokens=50
        )
    text = verdict.choices[0].text
    return {"score": noise(str(texts)), "verdict": text, "used": verdict.usage.completion_tokens}


async def delegator(row, base_url):
    """Asks another between two turns of its own conversation."""
    async with connect(base_url) as client:

        async def ask(messages):
            reply = await client.chat.completions.create(model="m", messages=messages, max_tokens=3)
            return reply.choices[0].message

        messages = [{"role": "user", "content": row["question"]}]
        messages.append(await ask(messages))
        advice = await ask([{"role": "user", "content": "Any advice?"}])
        final = await ask([*messages, {"role": "user", "content": f"Note: {advice.content}"}])
    return {"score": noise(final.content), "final": final.content}


async def talker(row, base_url):
    """Goes on until it is told that the episode has no tokens left."""
    messages = [{"role": "user", "content": row["question"]}]
    async with connect(base_url) as client:
        while True:
            reply = await client.chat.completions.create(model="m", messages=messages)
            if reply.usage.completion_tokens == 0:
                return {"score": noise(str(messages)), "reason": reply.choices[0].finish_reason}
            messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]


async def silent(row, base_url):
    return 1.0
