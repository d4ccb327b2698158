"""The examples of the recipes that bring their own data format and reward, on a tiny model."""

import pytest
from PIL import Image

from support.data import read_lines, write_rows
from support.examples import make_data, run_script
from support.tiny import load_tokenizer


@pytest.mark.parametrize(("example", "scores"), [("sql_r1", {-1}), ("simple_rl", {0, 1})])
def test_the_script_trains_on_raw_prompts(example, scores, model, tmp_path):
    run = run_script(example, tmp_path, f"model.path={model}", "trainer.device=cpu")
    assert run.latest == 3
    assert run.series("reward/unscored") == [0, 0, 0]

    prompts = {row["prompt"][0]["content"] for row in read_lines(run.folder / "data/train.jsonl")}
    tokenizer = load_tokenizer(model)
    for sample in run.samples(3):
        assert tokenizer.decode(sample["prompt_ids"]) in prompts
        assert sample["score"] in scores


@pytest.fixture
def score(cli, model, tmp_path):
    """The recipe's reward for each row and reply.

    These scorers read the prompt too, so the reply ends the prompt and the model adds one token.
    """

    def run(recipe: str, replies: list[tuple[dict, str]], *arguments: str) -> list[float]:
        rows = [row | {"prompt": row["prompt"][0]["content"] + reply} for row, reply in replies]
        cli(
            *("eval", "--recipe", recipe, f"model.path={model}", "trainer.device=cpu"),
            f"data.val_files={write_rows(tmp_path / 'replies.jsonl', rows)}",
            "data.max_prompt_length=1024",
            "data.max_response_length=1",
            f"trainer.validation_data_dir={tmp_path / 'scored'}",
            *arguments,
        )
        return [line["score"] for line in read_lines(tmp_path / "scored" / "0.jsonl")]

    return run


def test_sql_r1_rewards_the_gold_queries(score, tmp_path):
    def scores(rows, query):
        replies = [(row, f"So.</think><answer>```sql\n{query(row)}\n```</answer>") for row in rows]
        return score("sql-r1", replies, f"reward.sql.database_dir={tmp_path / 'databases'}")

    def gold(row):
        return row["reward_model"]["ground_truth"]["sql"]

    rows = make_data("sql_r1", tmp_path)
    assert min(scores(rows, gold)) > 6
    # No gold query has an empty result, which a useless query would match.
    assert scores(rows, lambda row: "SELECT 1 WHERE 0") == [0] * len(rows)
    assert scores(rows[:2], lambda row: "SELECT nothing") == [-1, -1]


def test_simple_rl_rewards_any_form_of_the_answer(score, tmp_path):
    rows = {row["reward_model"]["ground_truth"]: row for row in make_data("simple_rl", tmp_path)}
    cases = [
        ("7", r"3 + 4 = \boxed{7}", 1),
        ("7", r"\boxed{8}", 0),
        (r"\frac{3}{4}", r"\boxed{0.75}", 1),
        (r"\frac{3}{4}", r"\boxed{\frac{4}{3}}", 0),
        (r"\frac{1}{2}", "The answer is 2/4.", 1),
    ]
    replies = [(rows[truth], f"{reply}<|im_end|>") for truth, reply, _ in cases]
    assert score("simple-rl", replies) == [expected for *_, expected in cases]


@pytest.mark.slow
def test_sorting_shows_the_model_the_colour_of_the_right_bin(vision_model, tmp_path):
    settings = ["trainer.device=cpu", "trainer.total_training_steps=1", "data.val_max_samples=8"]
    settings += ["+data.mm_processor_kwargs.size.longest_edge=32", "rollout.n=2"]
    run = run_script("sorting", tmp_path, f"model.path={vision_model('idefics3')}", *settings)
    assert (run.folder / "report.html").exists()
    strong_channels = {"A": "G", "B": "R", "C": "RG", "D": "B"}
    for sample in run.samples(1):
        picture = Image.open(run.folder / "rollouts" / "images" / f"{sample['images'][0]}.png")
        [colour] = {colour for _, colour in picture.getcolors()} - {(255, 255, 255)}
        strong = [name for name, level in zip("RGB", colour, strict=True) if level > 127]
        assert "".join(strong) == strong_channels[sample["gts"]]
