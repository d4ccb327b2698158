"""What the command shows, and how it ends."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import subprocess
import sys
import termios

import pytest
import yaml

from support.runs import Run, started

ENDLESS = ["trainer.total_epochs=100000", "trainer.total_training_steps=100000"]


def read_until(stream, word: str) -> None:
    assert any(word in line for line in stream), f"the output ended without {word!r}"


@pytest.mark.parametrize("command", ["", "train", "sft", "eval", "export", "data gsm8k"])
def test_help_has_an_example(cli, command):
    output = cli(*command.split(), "--help")
    assert f"\n  ferl {command}" in output.out.partition("Example")[2]
    assert output.err == ""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "Usage"),
        ("trian", "train"),
        ("train --dryrun", "--dry-run"),
        ("train --recipe dappo", "dapo"),
        ("train a.yaml b.yaml", "defaults:"),
        ("export run", "--output"),
        ("data gsm8k --output d --train t.json", "--test"),
    ],
)
def test_a_wrong_command_line_has_status_2(cli, line, expected):
    output = cli(*line.split(), status=2)
    assert expected in output.err
    assert output.out == ""


def test_a_pipe_gets_one_plain_line_for_each_step(train):
    run = train(
        "trainer.total_training_steps=2",
        "trainer.val_before_train=true",
        "trainer.log_val_generations=6",
    )
    steps = {}
    for line in run.out.splitlines():
        pairs = {key: float(value) for key, value in (p.split(":") for p in line.split(" - "))}
        steps[pairs.pop("step")] = pairs
    assert steps == run.metrics
    assert "What is 64 plus" in run.err
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", run.out + run.err)


def test_a_dry_runs_output_is_a_settings_file(cli, train, tmp_path):
    resolved = train("--dry-run").out
    assert yaml.safe_load(resolved)["rollout"]["n"] == 4
    (tmp_path / "lr=1e-3.yaml").write_text(resolved)
    assert cli("train", "--dry-run", "lr=1e-3.yaml").out == resolved
    assert cli("train", "-cp", tmp_path, "--dry-run", "-cn=lr=1e-3").out == resolved


def test_a_terminal_gets_a_bar_and_short_lines(train, settings):
    train("trainer.total_training_steps=3")
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    arguments = ["train", *settings(), "trainer.total_training_steps=6", "trainer.test_freq=6"]
    shown = b""
    with started(*arguments, stdout=terminal, stderr=terminal, env=environment) as child:
        os.close(terminal)
        with contextlib.suppress(OSError):  # How a terminal says that its last writer has gone.
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert child.wait() == 0
    os.close(screen)
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", shown.decode())
    assert re.findall(r"step (\d) +score \S+ +length \S+ +entropy", text) == ["4", "5", "6"]
    assert "val toy/acc/mean@1" in text
    assert re.search(r"━ 6/6|━.* [45]/6  \d+s left", text)
    assert "─ 0/6" not in text


def test_a_closed_pipe_does_not_end_the_run(settings, tmp_path):
    with started("train", *settings(), "trainer.total_training_steps=3") as child:
        child.stdout.close()
        run = Run("", child.stderr.read(), tmp_path / "run")
        assert child.wait() == 0
    assert run.latest == 3
    assert "pipe" not in run.err.replace(str(tmp_path), "").lower()


def test_with_no_reader_left_a_runs_error_is_in_its_folder(settings, tmp_path):
    broken = "custom_reward_function.name=broken"
    with started("train", *settings(), broken, stderr=subprocess.STDOUT) as child:
        child.stdout.close()
        assert child.wait() == 1
    assert "the grader is broken" in (tmp_path / "run" / "error.txt").read_text()


def test_a_reward_in_this_process_may_print_with_no_reader(settings, tmp_path):
    script = """
import ferl, sys
def reward(solution_str, **_):
    print("scoring", flush=True)
    print("scored", file=sys.stderr)
    return len(solution_str)
ferl.train(None, *sys.argv[1:], "custom_reward_function.path=null", reward=reward)
"""
    command = [sys.executable, "-c", script, *settings(), "trainer.logger=[]"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        child.stdout.close()
        assert child.wait() == 0
    assert all(
        line["score"] == len(line["output"]) for line in Run("", "", tmp_path / "run").samples()
    )


def test_closing_the_terminal_saves(settings, tmp_path):
    screen, terminal = pty.openpty()

    def take_terminal():
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        # The tests themselves may run under nohup.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    options = {"stdout": terminal, "stderr": terminal, "start_new_session": True}
    with started("train", *settings(), *ENDLESS, preexec_fn=take_terminal, **options) as child:
        os.close(terminal)
        with open(screen, errors="replace") as lines:
            read_until(lines, "entropy")
        assert child.wait(120) == 130
    run = Run("", "", tmp_path / "run")
    assert run.latest == max(run.metrics)


def test_sighup_stays_ignored_under_nohup_and_sigterm_saves(settings, tmp_path):
    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    with started("train", *settings(), *ENDLESS, preexec_fn=nohup) as child:
        read_until(child.stdout, "step:1")
        child.send_signal(signal.SIGHUP)
        read_until(child.stdout, "step:40 ")
        child.terminate()
        run = Run(*child.communicate(timeout=120), tmp_path / "run")
    assert child.returncode == 130
    assert run.latest == max(run.metrics)


def test_ctrl_c_during_start_up_exits_at_once(settings, tmp_path):
    grader = tmp_path / "grader.py"
    grader.write_text("import sys, time\nprint('importing', file=sys.stderr)\ntime.sleep(1000)")
    with started("train", *settings(), f"custom_reward_function.path={grader}") as child:
        read_until(child.stderr, "importing")
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60) == ("", "")
    assert child.returncode == 130


def test_a_second_ctrl_c_ends_a_run_that_cannot_stop(settings, tmp_path):
    dataset = tmp_path / "dataset.py"
    dataset.write_text(f"""
import os, sys, time
from verl.utils.dataset import RLHFDataset

class Stuck(RLHFDataset):
    def __getitem__(self, item):
        if os.path.exists("{tmp_path}/run/metrics.jsonl"):
            print("stuck", file=sys.stderr)
            time.sleep(1000)
        return super().__getitem__(item)
""")
    custom = [f"data.custom_cls.path={dataset}", "data.custom_cls.name=Stuck"]
    with started("train", *settings(), *ENDLESS, *custom) as child:
        read_until(child.stderr, "stuck")
        child.send_signal(signal.SIGINT)
        read_until(child.stderr, "Ctrl-C again")
        for _ in range(60):
            child.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
        assert child.returncode == 130
        assert "Traceback" not in child.stderr.read()
