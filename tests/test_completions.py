"""`ferl completions`, with a real Tab in each real shell."""

import os
import pty
import select
import subprocess

import pytest

from support.cluster import PATIENCE_S
from support.programs import need

CASES = {
    "ferl rep\t": ["report"],
    "ferl doc\t": ["doctor"],
    "ferl train --dry\t": ["train", "--dry-run"],
    "ferl train --recipe da\t": ["train", "--recipe", "dapo"],
    "ferl train --dry-run rollout.temp\t1": ["train", "--dry-run", "rollout.temperature=1"],
    "ferl eval a=1 data.val_f\ttra\t": ["eval", "a=1", "data.val_files=train.jsonl"],
    "ferl sft data.messages\tm": ["sft", "data.messages_key=m"],
    "ferl train my\t": ["train", "my.yaml"],
    "ferl export x --dtype bf\t": ["export", "x", "--dtype", "bfloat16"],
}
# Each stands in for the command, so that a line shows what it was completed to.
STAND_IN = '#!/bin/sh\necho "$*" >> lines.txt\n'


@pytest.fixture
def folder(cli, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ferl").write_text(STAND_IN)
    (tmp_path / "bin/ferl").chmod(0o755)
    for name in ("train.jsonl", "my.yaml"):
        (tmp_path / name).touch()
    return tmp_path


def environment(folder) -> dict[str, str]:
    return {"PATH": f"{folder / 'bin'}:{os.defpath}", "HOME": str(folder), "TERM": "dumb"}


def type_into(shell: list[str], folder, setup: str) -> list[list[str]]:
    """Types each line when the prompt shows, and returns the arguments that ferl was given."""
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    command = ["setsid", "--ctty", *shell]
    with subprocess.Popen(command, cwd=folder, env=environment(folder), **streams) as process:
        try:
            for line in [f"{setup}; PS1=REA''DY", *CASES]:
                os.write(ours, f"{line}\n".encode())
                shown = b""
                # Completing may draw the prompt again, but not at the end of what is shown.
                while not shown.removesuffix(b"\x1b[?2004h").endswith(b"READY"):
                    assert select.select([ours], [], [], PATIENCE_S)[0], shown
                    shown += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    return [line.split() for line in (folder / "lines.txt").read_text().splitlines()]


def test_bash(cli, folder):
    (folder / "script").write_text(cli("completions", "bash").out)
    shell = [need("bash"), "--norc", "--noprofile", "-i"]
    assert type_into(shell, folder, "source ./script") == list(CASES.values())


def test_zsh(cli, folder):
    (folder / "bin/_ferl").write_text(cli("completions", "zsh").out)
    setup = "fpath=(~/bin $fpath); autoload compinit; compinit -u -D"
    assert type_into([need("zsh"), "-f", "-i"], folder, setup) == list(CASES.values())


def test_fish(cli, folder):
    (folder / "script").write_text(cli("completions", "fish").out)

    def offers(line: str) -> list[str]:
        program = "source script; complete --do-complete $argv[1]"
        command = [need("fish"), "--no-config", "-c", program, line]
        printed = subprocess.check_output(command, cwd=folder, env=environment(folder), text=True)
        return [offer.partition("\t")[0] for offer in printed.splitlines()]

    assert offers("ferl doc") == ["doctor"]
    assert offers("ferl train --recipe da") == ["dapo"]
    assert offers("ferl train rollout.temp") == ["rollout.temperature="]
    assert offers("ferl sft data.messages") == ["data.messages_key="]
