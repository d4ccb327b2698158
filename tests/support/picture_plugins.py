"""Plug-ins that show pictures from the working folder, each with `Picture N.` after it."""

import base64
import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.interactions.base import BaseInteraction
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.utils.dataset import RLHFDataset

# Picture 4 is this part of the row's image, after its first resize.
BOX = (20, 0, 90, 50)
SHORT = {"max_tokens": 6}


def noise(value) -> float:
    return zlib.crc32(str(value).encode()) % 1000 / 1000


def parts(number: int) -> list[dict]:
    image = {"type": "image", "image": Image.open(f"{number}.png")}
    return [image, {"type": "text", "text": f"Picture {number}."}]


class Zoom(BaseTool):
    async def create(self, instance_id=None, create_kwargs=None):
        assert create_kwargs["image"] == Image.open("1.png").convert("RGB")
        assert create_kwargs["cell"]["bytes"] == Path("1.png").read_bytes()
        return await super().create()

    async def execute(self, instance_id, parameters, agent_data, **kwargs):
        return ToolResponse(text="Picture 4.", image=[agent_data.image_data[0].crop(BOX)]), 0.0, {}


class WithToolImage(RLHFDataset):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        given = {"image": Image.open("1.png"), "cell": {"bytes": Path("1.png").read_bytes()}}
        return row | {"tools_kwargs": {"add": {"create_kwargs": given}}}


class Presenter(BaseInteraction):
    async def generate_response(self, instance_id, messages, **kwargs):
        assert messages[0]["content"][0]["image"] == Image.open("0.png").convert("RGB")
        return len(messages) > 3, parts(2), 0.0, {}


class Slides:
    """Pictures 1 and 2 have one size, and the action chooses between them."""

    def reset(self, seed, options):
        self.steps = 0
        return [Image.open("3.png"), "Picture 3."], {}

    def step(self, action):
        self.steps += 1
        number = 1 + len(action) % 2
        seen = [np.asarray(Image.open(f"{number}.png")), f"Picture {number}."]
        if self.steps == 3:  # The last observation is never read.
            seen = [{"type": "image", "image": b"broken"}]
        return seen, noise(action), self.steps == 3, False, {}


class WithHelpers(AgentLoopBase):
    """In the style of verl 0.9."""

    async def run(self, sampling_params, raw_prompt, **row):
        messages, mask = list(raw_prompt), []
        images = (await self.process_vision_info(messages))["images"]
        ids = prompt = await self.ct_build_initial_tokens(messages, images=images)
        try:
            await self.server_manager.generate("id", ids, sampling_params)
        except ValueError as error:
            assert "placeholders, and 0 images" in str(error)
        else:
            raise AssertionError("the model was shown placeholders without their images")
        for number in (1, 3, None):
            output = await self.server_manager.generate(
                "id", ids, sampling_params | SHORT, image_data=images
            )
            merged, mask, _ = await self.ct_merge_assistant_token(ids, output.token_ids, mask)
            if number:
                messages.append({"role": "assistant", "content": ""})
                longer = [*messages, {"role": "user", "content": parts(number)}]
                merged, mask, _ = await self.ct_merge_context_msg(
                    messages, longer, merged.token_ids, mask
                )
                messages, images = longer, [*images, Image.open(f"{number}.png")]
            ids = merged.token_ids
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=ids[len(prompt) :],
            response_mask=mask,
            multi_modal_data={"images": images},
            reward_score=noise(ids),
        )


class WithProcessor(AgentLoopBase):
    """In the style of verl 0.6. Its response ends in the middle of an image."""

    async def run(self, sampling_params, raw_prompt, multi_modal_data, **row):
        def encode(messages, images):
            text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
            return list(self.processor(text=[text], images=[images])["input_ids"][0])

        images, response, mask = multi_modal_data["image"], [], []
        prompt = encode(raw_prompt, images)
        for number in (2, 3):
            output = await self.server_manager.generate(
                "id", prompt + response, sampling_params | SHORT, image_data=images
            )
            images.append(Image.open(f"{number}.png"))
            shown = encode([{"role": "user", "content": parts(number)}], images[-1:])
            response += output.token_ids + shown
            mask += [1] * len(output.token_ids) + [0] * len(shown)
        end = len(response) - len(shown) + shown.index(self.processor.image_token_id) + 2
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response[:end],
            response_mask=mask[:end],
            multi_modal_data={"image": images},
            reward_score=noise(response),
        )


async def client_of_openai(row, base_url):
    import openai

    def showing(url, words):
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": words},
        ]
        return {"role": "user", "content": content}

    async with openai.AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0) as client:

        async def ask(messages):
            reply = await client.chat.completions.create(model="m", messages=messages, **SHORT)
            return reply.choices[0].message, reply.usage.prompt_tokens

        try:
            await ask([showing(Path("1.png").absolute().as_uri(), "?")])
        except openai.BadRequestError as error:
            refusal = error.message
        first, _ = await ask(row["raw_prompt"])
        uri = "data:image/png;base64," + base64.b64encode(Path("1.png").read_bytes()).decode()
        second, used = await ask([*row["raw_prompt"], first, showing(uri, "Picture 1.")])
    return {"score": noise([first.content, second.content]), "seen": json.dumps([refusal, used])}
