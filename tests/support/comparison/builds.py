"""Finds or makes a build of ferl, and runs commands on it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()


@dataclass(frozen=True)
class Case:
    """Commands that run in order, in one empty folder beside `inputs`."""

    commands: list[list[str]]
    needs_ray: bool = False


class CommandFailed(Exception):
    pass


def package_folder(source: str, unpacked: Path) -> Path:
    """The folder that holds the `ferl` package of a folder, a wheel or a commit."""
    path = Path(source).resolve()
    if path.is_dir():
        if not list(path.glob("ferl/_native*.so")):
            sys.exit(f"error: {source} holds no built ferl package. Give a checkout's python/")
        return path
    with zipfile.ZipFile(path if path.is_file() else wheel_of(source)) as wheel:
        wheel.extractall(unpacked)
    return unpacked


def wheel_of(revision: str) -> Path:
    """Builds it once, and keeps it in the target folder."""
    command = ["git", "-C", ROOT, "rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}"]
    if not (commit := subprocess.run(command, capture_output=True, text=True).stdout.strip()):
        sys.exit(f"error: {revision} is not a folder, a wheel or a commit")
    wheels = TARGET / "compare" / commit
    if not list(wheels.glob("*.whl")):
        build_wheel(commit, wheels)
    return next(wheels.glob("*.whl"))


def build_wheel(commit: str, wheels: Path) -> None:
    """Builds in a copy of the compiled dependencies.

    Cargo gives the crates of any two checkouts the same file names, and goes by their times. In a
    shared target folder it would take one commit's crates for the other's.
    """
    if "LIBTORCH" not in os.environ:
        sys.exit("error: LIBTORCH is not set. Build a commit with: make compare REF=COMMIT")
    wheels.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=wheels.parent) as scratch:
        source, target = Path(scratch, "source"), Path(scratch, "target")
        source.mkdir()
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "-xC", source], input=archive, check=True)
        ours = shutil.ignore_patterns("ferl[-_]*", "libferl_*", "lib_native*", "incremental")
        shutil.copytree(TARGET / "release", target / "release", symlinks=True, ignore=ours)
        # The commit's own build backend would move LIBTORCH, and so have torch-sys compiled again.
        command = ["maturin", "build", "--interpreter", sys.executable, "--target-dir", target]
        subprocess.run([*command, "--out", scratch], cwd=source, check=True)
        shutil.move(next(Path(scratch).glob("*.whl")), wheels)


class Build:
    """A process that has imported one `ferl` package, as will every process that it starts."""

    def __init__(self, name: str, package: Path, work: Path) -> None:
        self.name, self.work = name, work
        search = [str(package), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "support.comparison.runner", package],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=work,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search))},
        )

    def __enter__(self) -> "Build":
        return self

    def __exit__(self, *exception) -> None:
        self._process.__exit__(*exception)

    def run(self, name: str, case: Case) -> Path:
        """Returns what the case left. Both builds run it at one path, since runs record theirs."""
        running, kept = self.work / "case", self.work / self.name / name
        running.mkdir()
        request = {"folder": str(running), "commands": case.commands, "needs_ray": case.needs_ray}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            sys.exit(f"error: the {self.name} build's process died in the case {name}")
        kept.parent.mkdir(exist_ok=True)
        running.rename(kept)
        if error := json.loads(reply):
            raise CommandFailed(f"the {self.name} build failed: {error}")
        return kept
