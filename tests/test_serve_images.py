"""Images in requests to `ferl serve`, through the official client, against transformers."""

import base64
import functools
import http.server
import signal
import threading

import openai
import pytest
import torch
from transformers import AutoProcessor

from support import seeing, vision
from support.serving import serving

PICTURES = [
    vision.picture(seed, size) for seed, size in enumerate([(75, 50), (75, 50), (250, 190)])
]


def uri(file: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image(url: str, **options) -> dict:
    return {"type": "image_url", "image_url": {"url": url, **options}}


FIRST, SECOND, LARGE = (image(uri(vision.encoded(picture))) for picture in PICTURES)
QUESTION = {"type": "text", "text": "What is this?"}


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    """A folder with the first picture, and a link to a copy that lies outside it."""
    folder = tmp_path_factory.mktemp("media") / "allowed"
    folder.mkdir()
    for place in (folder, folder.parent):
        PICTURES[0].save(place / "first.png")
    (folder / "link.png").symlink_to(folder.parent / "first.png")
    return folder


@pytest.fixture(scope="module")
def site(allowed):
    """A web server for that folder. `asked` has the paths of its requests."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            site.asked.append(self.path)

    handler = functools.partial(Handler, directory=allowed)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        site.asked = []
        threading.Thread(target=site.serve_forever).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def ask(vision_model, allowed):
    options = ["--served-model-name=m", "--max-model-len=120", "--limit-images=5"]
    options += [f"--allowed-local-media-path={allowed}", "--allowed-media-domains=127.0.0.1"]
    model = vision_model("qwen2_5_vl")
    with serving(model, *options, stop=signal.SIGTERM, no_proxy="*") as client:

        def ask(*content, role="user", **options):
            messages = [{"role": role, "content": list(content)}]
            options |= {"temperature": 0, "max_tokens": 5, "logprobs": True}
            return client.chat.completions.create(model="m", messages=messages, **options)

        yield ask


def log_probs(reply) -> list[float]:
    return [token.logprob for token in reply.choices[0].logprobs.content]


def test_replies_to_images_are_those_of_transformers(ask, vision_model):
    folder = vision_model("qwen2_5_vl")
    model, processor = seeing.load(folder), AutoProcessor.from_pretrained(folder)
    for content, shown in [
        ([FIRST, QUESTION], [0]),
        ([SECOND, QUESTION], [1]),
        ([LARGE, QUESTION, FIRST], [2, 0]),
    ]:
        parts = [part if part is QUESTION else {"type": "image"} for part in content]
        messages = [{"role": "user", "content": parts}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=[text], images=[PICTURES[it] for it in shown], return_tensors="pt")
        greedy = model.generate(
            **inputs, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
        )
        expected = torch.cat(greedy.logits).log_softmax(-1).amax(-1).tolist()

        reply = ask(*content)
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        assert log_probs(reply) == pytest.approx(expected, abs=1e-4)
    chunks = [*ask(*content, stream=True, stream_options={"include_usage": True})]
    assert chunks[-1].usage == reply.usage


def test_files_and_urls_are_opened_only_where_the_operator_allows(ask, allowed, site):
    expected, port = log_probs(ask(FIRST)), site.server_port
    for url in [(allowed / "first.png").as_uri(), f"http://127.0.0.1:{port}/first.png"]:
        assert log_probs(ask(image(url, detail="auto"))) == expected
    for url, option in [
        ((allowed.parent / "first.png").as_uri(), "--allowed-local-media-path"),
        (f"{allowed}/../first.png", "--allowed-local-media-path"),
        ((allowed / "link.png").as_uri(), "--allowed-local-media-path"),
        (f"http://localhost:{port}/first.png", "--allowed-media-domains"),
    ]:
        with pytest.raises(openai.BadRequestError, match=option):
            ask(image(url))
    assert site.asked == ["/first.png"]
    (allowed / "large.png").write_bytes(vision.encoded(PICTURES[0]) + bytes(17_000_000))
    with pytest.raises(openai.BadRequestError, match=r"over 32.* in all"):
        ask(*[image("large.png")] * 2)


def test_an_unusable_part_is_refused_by_name_and_the_server_goes_on(ask):
    cut_short = vision.encoded(PICTURES[2])[:2000]
    for content, told in [
        ([QUESTION, image(uri(b"text"))], r"content\[1\].image_url: .* is not an image"),
        ([image(uri(cut_short))], "cannot be decoded"),
        ([image("data:image/png;base64,???")], "not valid base64"),
        ([image(uri(b"x"), detail="low")], "image_url.detail"),
        ([image(uri(b"x"), max_pixels=9)], "image_url.max_pixels"),
        ([{"type": "input_audio", "input_audio": {}}], "not `input_audio`"),
        ([{"type": "video_url", "video_url": {}}], "not `video_url`"),
        ([{"type": "image", "image": "0" * 32}], "not `image`"),
        ([FIRST] * 6, "6 images; send at most 5"),
        # Their headers are enough to refuse them.
        ([image(uri(cut_short))] * 5, "maximum context length is 120 .* for its images"),
    ]:
        with pytest.raises(openai.BadRequestError, match=told):
            ask(*content)
    with pytest.raises(openai.BadRequestError, match="assistant's message holds an image"):
        ask(FIRST, role="assistant")


def test_only_images_may_make_a_request_larger_than_8_mb(ask):
    def padded(size: int) -> dict:
        return image(uri(vision.encoded(PICTURES[0]) + bytes(size)))

    assert log_probs(ask(padded(7_000_000))) == log_probs(ask(FIRST))
    for part, told in [
        ({"type": "text", "text": "a" * 8_000_000}, "besides its images"),
        (padded(24_000_000), "larger than 32"),
    ]:
        with pytest.raises(openai.APIStatusError, match=told) as refusal:
            ask(part)
        assert refusal.value.status_code == 413
