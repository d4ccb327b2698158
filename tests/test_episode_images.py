"""Images from each kind of plug-in, in one step that transformers redoes."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

from support import oracle, vision
from support.seeing import Row, Scene

PLUGINS = "support.picture_plugins"
AGENTS = ["Slides", "WithHelpers", "WithProcessor", "client_of_openai"]
ROWS = [Row("<image>What is this?", (0,), agent) for agent in ["tool_agent", *AGENTS]]


class PluginScene(Scene):
    """No picture is in whole tokens, so it shows whether one was resized once or twice."""

    def __init__(self, model: Path, rows: list[Row], folder: Path):
        super().__init__(model, rows, folder)
        sizes = [(100, 60), (75, 50), (75, 50), (250, 190)]
        self.pictures = [vision.picture(seed, size) for seed, size in enumerate(sizes)]
        for number, picture in enumerate(self.pictures):
            picture.save(folder / f"{number}.png")
        if hasattr(self.processor.image_processor, "merge_size"):
            self.pictures[0] = self.pictures[0].resize((112, 56), Image.Resampling.BICUBIC)
        self.pictures.append(self.pictures[0].crop((20, 0, 90, 50)))

    def settings(self) -> list[str]:
        schema = {"type": "function", "function": {"name": "add", "description": "Zooms."}}
        files = {
            "tools": {"tools": [{"class_name": f"{PLUGINS}.Zoom", "tool_schema": schema}]},
            "users": {"interaction": [{"class_name": f"{PLUGINS}.Presenter"}]},
            "loops": [
                {"name": row.agent, "_target_": f"{PLUGINS}.{row.agent}"} for row in self.rows
            ],
        }
        files["loops"] = [entry for entry in files["loops"] if entry["name"] != "tool_agent"]
        for name, content in files.items():
            (self.folder / f"{name}.yaml").write_text(json.dumps(content))
        (self.folder / "support").symlink_to(Path(vision.__file__).parent)
        return [
            *(setting for setting in super().settings() if "function_tool" not in setting),
            "rollout.multi_turn.tool_config_path=tools.yaml",
            "rollout.multi_turn.interaction_config_path=users.yaml",
            "rollout.agent.agent_loop_config_path=loops.yaml",
            "rollout.agent.num_workers=1",
            "rollout.multi_turn.max_turn_length=8",
            "rollout.multi_turn.max_assistant_turns=3",
            "data.max_response_length=300",
        ]

    def agent(self, sample: dict) -> str:
        return self.rows[int(sample["gts"])].agent

    def shown_by_tools(self, sample: dict) -> list[int]:
        text = self.processor.decode(sample["prompt_ids"] + sample["response_ids"])
        return [int(number) for number in re.findall(r"Picture (\d)\.", text)]

    def assert_ids(self, sample: dict) -> None:
        """The prompt of an environment goes on with its first observation."""
        if self.agent(sample) != "Slides":
            super().assert_ids(sample)


@pytest.mark.slow
def test_each_plug_in_shows_images_in_turns_that_continue_one_sequence(
    train, vision_model, tmp_path
):
    scene = PluginScene(vision_model("qwen2_5_vl"), ROWS, tmp_path)
    dataset = [
        "data.custom_cls.path=support/picture_plugins.py",
        "data.custom_cls.name=WithToolImage",
    ]
    run = train(*scene.settings(), *dataset)
    scene.assert_step(run)
    metrics, shown = run.metrics[1], {row.agent: set() for row in ROWS}
    for name in ("recomputed_tokens", "unsampled_tokens", "tool_exceptions"):
        assert metrics[f"agent/{name}"] == 0
    for sample in run.samples():
        assert not sample["further_sequences"]
        shown[scene.agent(sample)].update(scene.shown_by_tools(sample))
        if scene.agent(sample) == "client_of_openai":
            refusal, used = json.loads(sample["seen"])
            assert "opens no URL or file" in refusal
            whole = len(sample["prompt_ids"] + sample["response_ids"])
            assert used == whole - len(oracle.turns(sample)[-1])
    assert list(shown.values()) == [{2, 4}, {1, 2, 3}, {1, 3}, {2}, {1}]


@pytest.mark.slow
def test_custom_loops_place_images_that_have_tiles(train, vision_model, tmp_path):
    scene = PluginScene(vision_model("idefics3"), ROWS[2:4], tmp_path)
    scene.assert_step(train(*scene.settings()))


@pytest.mark.parametrize(
    ("limit", "turns"), [("rollout.limit_images=3", 2), ("data.max_response_length=24", 1)]
)
def test_an_image_past_a_limit_ends_the_episode(train, vision_model, tmp_path, limit, turns):
    scene = PluginScene(vision_model("qwen2_5_vl"), ROWS[1:2], tmp_path)
    run = train(*scene.settings(), limit)
    for sample in run.samples():
        assert len(oracle.turns(sample)) == len(scene.shown_by_tools(sample)) == turns
        assert sample["response_mask"][-1] == 1
