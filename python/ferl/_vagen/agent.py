"""`gym_agent`: a ferl environment that plays whichever of VAGEN's environments its row names."""

import functools
import inspect
import math
import reprlib
import sys
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from .._host import results
from .._host.agents.clock import InvalidError, Threads, invoke
from .._host.agents.media import is_picture
from .._host.loading import RefusalError, explain
from . import registry

_MARKER = "<image>"
_CLASSIC_PIXELS = (512**2, 2048**2)
_CLASSIC_TURNS = 5


class GymAgent:
    """`max_turns` is for rows that have none. `ends_on_success` holds for Lite's environments."""

    def __init__(self, max_turns: int | None, ends_on_success: bool) -> None:
        self._turns_left = max_turns or _CLASSIC_TURNS
        self._ends_on_success = ends_on_success
        self._environment: Any = None
        self._thread = Threads(1, "ferl-environment")
        self._turn_metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._fields: dict[str, Any] = {"traj_success": 0.0, "step_failed": 0.0}

    async def reset(self, seed: int, options: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The driver has put the row's environment in `options`, in the form of Lite's rows."""
        config = options["config"]
        if config.get("use_state_reward"):
            raise InvalidError(
                "the config sets `use_state_reward`, and ferl has no LLM judge; "
                "remove it, or call your judge in the environment's `step`"
            )
        try:
            self._maker = registry.find(options["env_name"])
        except RefusalError as refusal:
            raise InvalidError(f"{refusal}; {refusal.problem['remedy']}") from None
        make = functools.partial(self._maker.make, config)
        self._environment = await invoke(make, self._maker.is_async, self._thread)
        self._turns_left = options.get("max_turns") or self._turns_left

        own_seed = options.get("seed")
        match await self._call("reset", seed=seed if own_seed is None else own_seed):
            case (observation, _):
                first = await self._content(observation)
            case other:
                raise InvalidError(f"reset returned {reprlib.repr(other)}, not (obs, info)")
        system = await self._call("system_prompt")
        return first, {
            "system_prompt": await self._content(system) if isinstance(system, Mapping) else system,
            "max_turn_length": options.get("response_length_per_turn"),
        }

    async def step(self, action: str) -> tuple[list[Any], Any, bool, bool, dict[str, Any]]:
        try:
            returned = await self._call("step", action)
        except Exception as error:
            if self._maker.is_classic:
                raise
            return [], 0.0, True, False, self._fields | _report(error)
        match returned:
            case (observation, reward, done, Mapping() | None as info):
                self._record(info or {})
            case other:
                expected = "(obs, reward, done, info)"
                raise InvalidError(f"step returned {reprlib.repr(other)}, not {expected}")
        if not self._maker.is_classic and self._ends_on_success:
            done = done or self._fields["traj_success"]
        self._turns_left -= 1
        is_last = done or self._turns_left == 0
        # The model never sees the last observation.
        content = [] if is_last else await self._content(observation)
        return content, reward, bool(done), self._turns_left == 0, self._fields

    async def final_reward(self) -> Any:
        has_one = self._maker.is_classic and hasattr(self._environment, "compute_reward")
        return await self._call("compute_reward") if has_one else 0.0

    async def close(self) -> None:
        try:
            if hasattr(self._environment, "close"):
                await self._call("close")
        finally:
            self._thread.shutdown(wait=False)

    async def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        method = getattr(self._environment, name)
        work = functools.partial(method, *arguments, **options)
        return await invoke(work, inspect.iscoroutinefunction(method), self._thread)

    def _record(self, info: Mapping[str, Any]) -> None:
        """Turn metrics are averaged over the episode. A trajectory metric has its last value."""
        metrics = info.get("metrics") or {}
        for name, value in _numbers(metrics.get("turn_metrics")).items():
            self._turn_metrics[name].append(value)
            self._fields[name] = fmean(self._turn_metrics[name])
        of_episode = _numbers(metrics.get("traj_metrics"))
        self._fields |= of_episode
        source = of_episode if self._maker.is_classic else info
        if source.get("success", source.get("is_success")):
            self._fields["traj_success"] = 1.0

    async def _content(self, observation: Any) -> list[Any]:
        """An observation's texts, with its images between them."""
        if not isinstance(observation, Mapping) or not isinstance(observation.get("obs_str"), str):
            shown = reprlib.repr(observation)
            raise InvalidError(f"the observation is {shown}, not a dict with the text `obs_str`")
        media = observation.get("multi_modal_input") or observation.get("multi_modal_data") or {}
        for marker, items in media.items():
            if marker != _MARKER and len(items):
                raise InvalidError(f"the observation has items for `{marker}`; use only {_MARKER}")
        images = list(media.get(_MARKER, ()))
        first, *texts = observation["obs_str"].split(_MARKER)
        if len(texts) != len(images):
            raise InvalidError(
                f"`obs_str` has {len(texts)} of {_MARKER}, but the observation's list of images "
                f"has {len(images)}; give one image for each marker"
            )
        if not all(map(is_picture, images)):
            raise InvalidError(f"the observation's images are {reprlib.repr(images)}, not PIL's")
        if self._maker.is_classic and images:
            images = await invoke(lambda: [*map(_scaled, images)], False, self._thread)
        content: list[Any] = [first]
        for image, text in zip(images, texts, strict=True):
            content += [image, text]
        return content


def _numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    plain = results.plain(metrics or {})
    return {name: float(value) for name, value in plain.items() if isinstance(value, int | float)}


def _scaled(image: Any) -> Any:
    """Classic brings each image's area within bounds before the model's processor sees it."""
    from PIL import Image

    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    (least, most), area = _CLASSIC_PIXELS, image.width * image.height
    factor = math.sqrt(min(max(area, least), most) / area)
    size = (int(image.width * factor), int(image.height * factor))
    # Pillow would scale an image with a palette by its nearest pixels.
    image = image.convert("RGBA") if image.mode == "P" else image
    return image.resize(size, Image.Resampling.BICUBIC)


def _report(error: Exception) -> dict[str, Any]:
    """The fields of an episode that Lite ends because its `step` raised."""
    refusal = explain("the environment", "`step` raised", error)
    _warn_once(refusal.problem["subject"], type(error).__name__)
    return {"step_failed": 1.0, "step_error": str(refusal)}


@functools.cache
def _warn_once(place: str, kind: str) -> None:
    print(
        f"warning: {place}: `step` raised {kind}, so the episode ends with no reward for that "
        "turn. Such episodes are counted as `step_failed`, and rollout files have the `step_error`",
        file=sys.stderr,
    )
