"""`ferl report`, and its page in a real browser."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image, ImageChops, ImageStat
from playwright.sync_api import expect

from support.browser import Report, chromium
from support.runs import KL_LOSS, snapshot
from support.seeing import Row, Scene

STORED = Path(__file__).with_name("stored") / "format_1"
HOSTILE = (
    "</script><script>window.ran = 1; alert('script')</script><!--<script>"
    "<img src=picture.png onerror=\"window.ran = 2\"><a href='other.html'>link</a> &amp; %{y}"
    "\u2028 {json} ${1} \\u003c"
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def report(browser, cli, tmp_path):
    """Opens the report of some runs. By the test's end, the page must have had no trouble."""
    opened = []

    def open_report(*runs: Path, **options) -> Report:
        cli("report", *runs)
        opened.append(Report(browser, tmp_path / "report.html", **options))
        return opened[-1]

    yield open_report
    for one in opened:
        one.page.close()
        assert one.troubles == []


def write_lines(path: Path, records) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_run(folder: Path, steps: dict[int, dict], samples=None, **settings) -> Path:
    """As it is after having been moved from where it was started."""
    write_lines(folder / "metrics.jsonl", ({"step": s, "data": d} for s, d in steps.items()))
    trainer = {"default_local_dir": "old/place"}
    for step, records in (samples or {}).items():
        trainer["rollout_data_dir"] = "old/place/rollouts"
        write_lines(folder / "rollouts" / f"{step}.jsonl", records)
    (folder / "settings.yaml").write_text(yaml.safe_dump({"trainer": trainer} | settings))
    return folder


def record(group: int, score: float | None, output: str = "text", **more) -> dict:
    prompt = f"system\nBe brief.\nQuestion {group}\nassistant"
    return {"uid": f"prompt-{group}", "input": prompt, "output": output, "score": score} | more


def rewards(*values) -> dict[int, dict]:
    return {step: {"critic/score/mean": value} for step, value in enumerate(values, 1)}


def test_the_page_shows_what_a_real_run_logged(train, report):
    run = train(*KL_LOSS, "trainer.total_training_steps=3", "trainer.test_freq=2")
    before = snapshot(run.folder)
    shown = report(run.folder)
    assert snapshot(run.folder) == before

    validation = next(name for name in run.metrics[2] if name.startswith("val-core/"))
    main = ["critic/score/mean", "response_length/mean", "actor/entropy", "actor/kl_loss"]
    for metric in (*main, validation):
        logged = {step: data[metric] for step, data in run.metrics.items() if metric in data}
        assert shown.lines(metric) == [pytest.approx(logged, rel=1e-5)]
    assert "Step 3 of 3" in shown.texts(".about")[0]

    assert len(shown.texts(".group")) == 4
    shown.page.locator(".group").nth(1).click()
    second = run.samples(3)[4:8]
    assert shown.texts(".prompt pre") == [second[0]["input"]]
    assert shown.texts(".response pre") == [one["output"] for one in second if one["output"]]
    scores = [float(text) for text in shown.texts(".response strong")]
    assert scores == pytest.approx([one["score"] for one in second], rel=1e-2)

    shown.page.get_by_label("Responses of").select_option("Validation")
    shown.page.get_by_label("Step", exact=True).fill("0")
    assert shown.texts("#samples output") == ["Step 2"]
    assert shown.texts(".prompt pre") == [run.validation(2)[0]["input"]]

    shown.page.get_by_role("button", name="prompt_length").click()
    assert len(shown.lines("prompt_length/max", "metrics")[0]) == 3


@pytest.mark.parametrize("has_policy", [True, False])
def test_a_script_tag_stays_text_wherever_it_is(report, tmp_path, has_policy):
    """The page's content security policy is only the second line of defence."""
    name = '<a href="other.html">a&amp;%{y}<img src=x onerror=alert(1)>'
    steps = {step: {"critic/score/mean": 0.5, f"val-core/{HOSTILE}": 1} for step in range(99)}
    turns = [{"own": True, "text": HOSTILE}, {"own": False, "text": HOSTILE}]
    records = [
        record(0, 1, HOSTILE, input=HOSTILE, gts=HOSTILE, **{HOSTILE: HOSTILE}),
        record(0, None, turns=turns, reward_error=HOSTILE),
    ]
    run = write_run(tmp_path / name, steps, {2: records}, model={"path": HOSTILE})
    shown = report(run, write_run(tmp_path / "plain", rewards(0, 1)), bypass_csp=not has_policy)

    assert shown.texts(".detail pre") == [HOSTILE] * 4
    assert shown.texts(".detail bdi") == [HOSTILE] * 2
    assert shown.texts(".detail .bad") == [HOSTILE]
    assert HOSTILE in shown.texts(".settings td")
    assert f"val-core/{HOSTILE}" in shown.texts("figcaption code")
    shown.chart("critic/score/mean").hover()
    expect(shown.page.locator(".hoverlayer").first).to_contain_text(name[:30])
    assert shown.page.locator("main a, main img, main script").count() == 0
    assert shown.page.evaluate("window.ran") is None


def test_the_policy_stops_any_other_script_and_any_request(report, tmp_path):
    shown = report(write_run(tmp_path / "run", rewards(0, 1)))
    blocked = shown.page.evaluate("""() => new Promise((resolve) => {
        const blocked = [];
        document.addEventListener("securitypolicyviolation", (event) => {
            if (blocked.push(event.effectiveDirective) === 2) resolve(blocked.sort());
        });
        const script = document.createElement("script");
        script.textContent = "window.ran = 1";
        document.body.append(script);
        fetch("other.html").catch(() => {});
    })""")
    assert blocked == ["connect-src", "script-src-elem"]
    assert shown.page.evaluate("window.ran") is None
    shown.page.close()
    shown.troubles.clear()


def test_runs_are_compared(report, tmp_path):
    env = {"env_vars": {"WANDB_API_KEY": "not-for-others"}}
    slow = write_run(tmp_path / "slow/1", rewards(0, 0.1), actor={"lr": 1, "clip": 2}, ray=env)
    fast = write_run(tmp_path / "fast/1", rewards(0, 0.5, 1), actor={"lr": 3, "clip": 2}, ray=env)
    shown = report(slow, fast, slow / "metrics.jsonl")
    assert shown.texts("#overview h2") == ["slow/1", "fast/1"]
    assert shown.lines("critic/score/mean") == [{1: 0, 2: 0.1}, {1: 0, 2: 0.5, 3: 1}]
    assert shown.texts(".settings tbody tr > *") == ["actor.lr", "1", "3"]
    shown.page.get_by_label("Settings to show").select_option(index=1)
    assert "actor.clip" in shown.texts(".settings th")
    assert "not-for-others" not in (tmp_path / "report.html").read_text()

    shown.page.get_by_label("slow/1").uncheck()
    expect(shown.chart("critic/score/mean").locator(".trace")).to_have_count(1)


def test_groups_are_filtered_and_an_episode_shows_whose_turn_it_is(report, tmp_path):
    turns = [{"own": own, "text": text} for own, text in ((True, "call"), (False, "result"))]
    records = [record(0, 1), record(0, 1), record(1, 0, "Needle"), record(1, 1, turns=turns)]
    records += [record(2, None, reward_error="timed out"), record(2, 0)]
    shown = report(write_run(tmp_path / "run", rewards(0.5), {1: records}))
    assert shown.texts(".gist") == ["Question 0", "Question 1", "Question 2"]
    shown.page.get_by_label("Filter").select_option("Not all scored")
    assert shown.texts(".response strong, .response .bad") == ["not scored", "timed out", "0"]
    shown.page.get_by_label("Filter").select_option("Rewards differ")
    assert shown.texts(".gist") == ["Question 1"]
    assert shown.texts(".response pre.other") == ["result"]
    assert "+0.5 from the mean" in shown.texts(".response")[1]
    shown.page.get_by_label("Filter").select_option("All groups")
    shown.page.get_by_label("Search this step").fill("needle")
    assert shown.texts(".gist") == ["Question 1"]


def test_the_phases_add_up_to_all_the_time(report, tmp_path):
    step = {"timing_s/step": 40, "timing_s/gen": 20, "timing_s/update_actor": 15}
    shown = report(write_run(tmp_path / "run", {1: step, 2: step | {"timing_s/testing": 20}}))
    assert shown.texts(".phases tr") == [
        "Sampling and rewards40.0%40 s",
        "Updating the policy30.0%30 s",
        "Rest of the step10.0%10 s",
        "Validation20.0%20 s",
    ]
    assert shown.texts("#overview dd") == ["1 min 40 s", "40 s a step"]


def test_the_warnings_are_those_that_the_run_printed(train, report, tmp_path):
    (tmp_path / "zero.py").write_text("def compute_score(**_): return 0")
    run = train("custom_reward_function.path=zero.py", "trainer.total_training_steps=8")
    lost = {"step": 99, "rank": 1, "host": "b", "phase": "updating", "cause": "it was killed"}
    write_lines(run.folder / "faults.jsonl", [lost | {"remedy": "find out why"}])
    shown = report(run.folder)
    *watched, fault = shown.texts(".warning p:not(.advice)")
    assert any("has had the reward 0" in finding for finding in watched)
    assert all(finding in run.err for finding in watched)
    assert fault == "worker 1 on b was lost while updating: it was killed"
    assert shown.chart("critic/score/mean").evaluate("plot => plot.layout.shapes.length") == 1


def test_a_running_damaged_or_new_run_shows_what_it_has(cli, report, tmp_path):
    damaged = write_run(tmp_path / "damaged", rewards(0.25, None))
    (damaged / "settings.yaml").unlink()
    with (damaged / "metrics.jsonl").open("a") as file:
        file.write('\0\0\n{"step": 3, "data": {"critic/score/mean": 1}}\n{"step": 4, "da')
    new = write_run(tmp_path / "new", {}, {1: []})
    (new / "metrics.jsonl").unlink()
    shutil.rmtree(new / "rollouts")

    warnings = cli("report", damaged, new).err
    assert re.search(
        r"damaged: 1 line of .*metrics.jsonl could not be read, first line 3", warnings
    )
    shown = report(damaged, new)
    assert shown.lines("critic/score/mean") == [{1: 0.25, 2: None, 3: 1}]
    assert shown.texts("figure .bad") == ["damaged: Not finite at 1 step, first at step 2"]
    gaps = "\n".join(shown.texts("#gaps li"))
    for gap in ("settings.yaml", "first line 3", "no step has been logged", "rollout_data_dir"):
        assert gap in gaps
    assert "No step yet" in report(new).texts(".about")[0]


def test_sft_and_the_stored_runs_have_reports(cli, report, model, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Seven."}]
    write_lines(tmp_path / "chats.jsonl", [{"messages": chat}] * 4)
    files = [f"data.{name}_files=chats.jsonl" for name in ("train", "val")]
    folder = ["trainer.default_local_dir=sft", "trainer.total_epochs=1", "trainer.device=cpu"]
    cli("sft", f"model.path={model}", "data.train_batch_size=2", *files, *folder)
    shown = report(tmp_path / "sft", STORED / "ppo", STORED / "spin_lora")
    assert [list(line) for line in shown.lines("train/loss")] == [[1, 2]]
    assert [list(line) for line in shown.lines("val/loss")] == [[2]]
    assert shown.lines("critic/score/mean")[0] == {1: 0.35}
    assert "trainer.rollout_data_dir" in shown.texts("#samples")[0]
    assert shown.texts("#gaps") == []


def test_a_long_run_makes_a_small_page_that_says_what_it_left_out(report, tmp_path):
    steps = {step: {"actor/grad_norm": 1 + 999 * (step == 12_345)} for step in range(1, 20_001)}
    steps[20_000] |= {f"val-aux/{source}/acc/mean@1": 1 for source in range(500)}
    run = write_run(tmp_path / "run", steps, {1: []})
    long = "begin" + "<" * 20_000 + "end"
    write_lines(run / "rollouts/1.jsonl", (record(n // 8, n % 2, long) for n in range(32)))
    for step in range(2, 2001):
        (run / f"rollouts/{step}.jsonl").symlink_to("1.jsonl")

    shown = report(run)
    assert (tmp_path / "report.html").stat().st_size < 11e6
    lows, highs, means = shown.lines("actor/grad_norm")
    assert len(means) <= 512
    assert (min(lows.values()), max(highs.values())) == (1, 1000)
    assert "up to 64 steps" in shown.texts("#curves p.note")[0]
    assert shown.texts("#samples p.note") == [
        "The page holds 9 of 2,000 recorded steps, and only the first of this step's groups (1)."
    ]
    assert re.fullmatch("begin<+10,008 characters left out<+end", shown.texts(".passage")[1])
    assert "leaves out 101 metrics" in shown.texts("#gaps")[0]


def test_charts_zoom_together_and_follow_the_colour_scheme(report, tmp_path):
    steps = {step: {"critic/score/mean": step, "actor/entropy": 1} for step in range(1, 101)}
    shown = report(write_run(tmp_path / "run", steps), color_scheme="light")
    reward, entropy = shown.chart("critic/score/mean"), shown.chart("actor/entropy")
    box, mouse = reward.bounding_box(), shown.page.mouse
    mouse.move(box["x"] + 120, box["y"] + 80)
    mouse.down()
    mouse.move(box["x"] + 220, box["y"] + 80, steps=4)
    mouse.up()
    expect(entropy).to_have_js_property("layout.xaxis.autorange", False)
    start, end = entropy.evaluate("plot => plot.layout.xaxis.range")
    assert 10 < start < end < 70
    reward.dblclick(position={"x": 150, "y": 80})
    expect(entropy).to_have_js_property("layout.xaxis.autorange", True)

    line = reward.locator(".scatterlayer .js-line")
    light = line.evaluate("line => getComputedStyle(line).stroke")
    shown.page.emulate_media(color_scheme="dark")
    expect(line).not_to_have_css("stroke", light)
    shown.page.set_viewport_size({"width": 390, "height": 800})
    expect(shown.page.locator("html")).to_have_js_property("scrollWidth", 390)


def test_mistakes_are_explained_and_cost_no_file(cli, tmp_path, monkeypatch):
    run = write_run(tmp_path / "runs/a", rewards(1))
    errors = cli("report", "absent", "runs", status=1).err
    assert "absent: cannot find the run" in errors
    assert re.search(r"runs: this is not a run's folder.*\nhint: .*such as runs/a", errors)
    before = snapshot(run)
    assert ".html" in cli("report", run, "-o", run / "metrics.jsonl", status=1).err
    assert "cannot write the report" in cli("report", run, "-o", "no/such.html", status=1).err
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert "pip install plotly" in cli("report", run, status=1).err
    assert snapshot(run) == before
    assert not (tmp_path / "report.html").exists()


def test_only_a_previews_own_file_becomes_a_picture(report, tmp_path):
    good, missing, markup, link = (f"{number:032x}" for number in range(4))
    names = [good, missing, markup, link, "../../../private.png", "constructor", HOSTILE]
    run = write_run(tmp_path / "run", rewards(1), {1: [record(0, 1, input_images=names)]})
    previews = run / "rollouts" / "images" / "previews"
    previews.mkdir(parents=True)
    for path in (previews / good, run / "private.png"):
        Image.new("RGB", (7, 5)).save(path, "PNG")
    (previews / markup).write_text("<svg xmlns='http://www.w3.org/2000/svg' onload='alert(1)'/>")
    (previews / link).symlink_to(run / "private.png")

    shown = report(run)
    assert [picture.size for picture in shown.pictures(".prompt")] == [(7, 5)]
    assert shown.texts(".prompt .gap") == ["Picture left out"] * 6


def test_an_episodes_pictures_stand_beside_its_turns(train, report, vision_model, tmp_path):
    rows = [Row("Look for <image> in the album.", (3,), "tool_agent")] * 2
    scene = Scene(vision_model("qwen2_5_vl"), rows, tmp_path)

    def numbers_of(pictures) -> list[int]:
        """The page's previews are JPEG, so they are only close to the scene's pictures."""
        return [
            number
            for picture in pictures
            for number, known in enumerate(scene.pictures)
            if picture.size == known.size
            and max(ImageStat.Stat(ImageChops.difference(picture, known)).mean) < 25
        ]

    run = train(*scene.settings())
    samples, stored = run.samples(), run.folder / "rollouts" / "images"
    in_turns = [scene.shown_by_tools(sample) for sample in samples]
    for sample, numbers in zip(samples, in_turns, strict=True):
        files = [stored / f"{digest}.png" for digest in sample["images"]]
        assert numbers_of(map(Image.open, files)) == [3, *numbers]
    assert len(list(stored.glob("*.png"))) == len({3}.union(*in_turns)) > 1

    shown = report(run.folder)
    for group in range(2):
        shown.page.locator(".group").nth(group).click()
        assert numbers_of(shown.pictures(".prompt")) == [3]
        numbers = [number for turns in in_turns[3 * group : 3 * group + 3] for number in turns]
        assert numbers_of(shown.pictures(".response")) == numbers
        beside = "".join(shown.texts(".response .other:has(+ .pictures)"))
        assert [int(number) for number in re.findall(r"Picture (\d)\.", beside)] == numbers
