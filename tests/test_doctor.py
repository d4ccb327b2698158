"""`ferl doctor`, and what a user sees with the wrong torch."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import ferl
from ferl import _doctor
from ferl._doctor import machine, packages
from ferl._doctor.probe import Torch
from support.runs import FERL

PACKAGE = Path(ferl.__file__).parent
H100 = {"name": "H100", "memory": 85 * 10**9, "major": 9}
# It ends the process at the first attempt to use the network or to import Ray.
GUARD = """
import os, sys
def guard(event, arguments):
    if event.startswith("socket.") or (event == "import" and arguments[0] == "ray"):
        print("forbidden:", event, arguments, file=sys.stderr, flush=True)
        os._exit(99)
sys.addaudithook(guard)
"""


def findings(report: str) -> dict[str, str]:
    """Each topic's lines, with the level first and single spaces."""
    found = {}
    for entry in re.split(r"\n(?! )", report.partition("\n\n")[0]):
        level, topic, *words = entry.split()
        found[topic] = " ".join([*found.get(topic, "").split(), level, *words])
    return found


def run(*command, first_on_path: Path, **environment) -> subprocess.CompletedProcess:
    path = os.pathsep.join([str(first_on_path), str(PACKAGE.parent)])
    environment = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def write_torch(folder: Path, version: str, source: str = "") -> None:
    (folder / "torch").mkdir()
    (folder / "torch/version.py").write_text(f"__version__ = '{version}'\ncuda = None")
    (folder / "torch/__init__.py").write_text(f"from .version import __version__\n{source}")


@pytest.fixture
def doctor(cli, monkeypatch, tmp_path):
    """Examines a made-up machine, whose files are given by their paths."""
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path / "cgroup")
    for name in ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)

    def examine(torch: Torch, files: dict[str, str], *arguments, status=0) -> dict[str, str]:
        monkeypatch.setattr(_doctor, "ask_torch", lambda: torch)
        memory = "MemTotal: 62500000 kB\nMemAvailable: 31250000 kB"
        for name, text in ({"proc/meminfo": memory} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return findings(cli("doctor", *arguments, status=status).out)

    return examine


def test_a_sound_installation_passes_and_nothing_is_contacted(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    done = run(FERL, "doctor", tmp_path, first_on_path=tmp_path, RAY_ADDRESS="127.0.0.1:1")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    found = findings(done.stdout)
    assert found["torch"].startswith("ok 2.11.0")
    assert found["ray"].endswith("RAY_ADDRESS is 127.0.0.1:1 (not contacted)")
    assert all(found[topic].startswith("ok") for topic in ("python", "ferl", "packages", "wandb"))
    assert "ferl can train here" in done.stdout


def test_in_a_bare_python_it_names_everything_that_is_missing(tmp_path):
    venv.create(tmp_path / "bare")
    (tmp_path / "wandb").mkdir()  # A folder of logs is no package.
    python = tmp_path / "bare/bin/python"
    done = run(python, "-m", "ferl", "doctor", first_on_path=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    found = findings(done.stdout)
    assert found["torch"].startswith("error ferl needs torch 2.11, which does not import")
    assert found["torch"].endswith(f"hint: run {python} -m pip install 'torch==2.11.*'")
    assert found["packages"].count("not installed") == len(packages.REQUIRED)
    assert found["wandb"].startswith("absent not installed, and needed for trainer.logger")
    assert {"cpu", "memory", "disk", "ray"} < set(found)
    assert done.stdout.endswith("until you fix: torch, packages.\n")


def test_the_wrong_torch_is_one_sentence_at_import_and_the_doctor_names_it(tmp_path):
    write_torch(tmp_path, "2.9.1+cu128", "raise SystemExit('it need not be loaded')")
    cause = "ferl needs torch 2.11, but 2.9.1+cu128 is installed"
    for module in ("ferl", "ferl._native"):
        done = run(sys.executable, "-c", f"import {module}", first_on_path=tmp_path)
        remedy = f"run {sys.executable} -m pip install 'torch==2.11.*'"
        assert done.stderr.splitlines()[-1] == f"ImportError: {cause}: {remedy}"
    for command in ([FERL], [sys.executable, "-m", "ferl"]):
        error, _hint = run(*command, "train", first_on_path=tmp_path).stderr.splitlines()
        assert error == f"error: torch: {cause}"
        done = run(*command, "doctor", first_on_path=tmp_path)
        assert done.returncode == 1
        assert findings(done.stdout)["torch"].startswith(f"error {cause} hint: run ")


def test_a_torch_without_the_libraries_that_ferl_was_built_for_is_explained(tmp_path):
    write_torch(tmp_path, "2.11.0")
    done = run(FERL, "train", first_on_path=tmp_path, LD_LIBRARY_PATH="")
    error, hint = done.stderr.splitlines()
    assert error.startswith("error: torch: ferl was built for another build of torch")
    assert "pip install" in hint


def test_the_doctor_outlives_a_torch_that_crashes(tmp_path):
    write_torch(tmp_path, "2.11.0", "import os; os.kill(os.getpid(), 9)")
    found = findings(run(FERL, "doctor", first_on_path=tmp_path).stdout)
    assert found["torch"].startswith("error loading it ended Python (Killed)")
    assert "memory" in found


@pytest.mark.parametrize(
    ("torch", "visible", "expected"),
    [
        (Torch("2.11.0", "13.0", gpus=[H100] * 2), None, "ok 2 x H100, 85.0 GB"),
        (Torch("2.11.0", "13.0", gpus=[H100 | {"major": 7}]), None, "warning .*older than Ampere"),
        (Torch("2.11.0+cpu"), None, "warning .*535.104.05, but this torch is built for CPUs only"),
        (Torch("2.11.0", "13.0", complaint="old"), None, "warning .*: old hint: update the driver"),
        (Torch("2.11.0", "13.0"), "", "warning .*CUDA_VISIBLE_DEVICES is ''"),
        (Torch("2.11.0", "13.0"), None, "warning .*finds no GPU hint: check that nvidia-smi"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_its_reason(doctor, monkeypatch, torch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    driver = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19"
    assert re.match(expected, doctor(torch, {"proc/driver/nvidia/version": driver})["gpu"])


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/job/task", "memory/memory.limit_in_bytes")],
)
def test_a_containers_memory_limit_counts(doctor, group, file):
    assert doctor(Torch(), {})["memory"] == "ok 64.0 GB, of which at most 32.0 GB is free"
    files = {"proc/self/cgroup": group, "cgroup/job/task/memory.max": "max"}
    found = doctor(Torch(), files | {f"cgroup/{file}": "2000000000\n"})
    assert found["memory"].startswith("warning 2.0 GB (the limit of this container or job)")


def test_a_full_disk_and_a_folder_that_cannot_be_written(doctor, monkeypatch):
    full = shutil.disk_usage(".")._replace(free=64_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    found = doctor(Torch(gpus=[H100] * 2), {"file": ""}, "file/runs", status=1)["disk"]
    assert re.match(r"error cannot write runs to \S+/file/runs: Not a directory", found)
    assert re.search(r"only 64 MB is free for downloads in \S+ hint: set HF_HOME", found)
    assert "only 64 MB is free for NCCL in /dev/shm" in found


def test_ray_is_missed_only_where_it_would_be_used(doctor, monkeypatch):
    monkeypatch.setattr(packages, "_version", lambda name: "2.9.3")
    assert doctor(Torch(), {}, status=1)["ray"].startswith("warning 2.9.3 is too old")
    monkeypatch.setattr(packages, "_version", lambda name: "2.41.0")
    assert doctor(Torch(), {}, status=1)["ray"].startswith("warning 2.41.0 has no token")
    monkeypatch.setitem(sys.modules, "ray", None)
    assert doctor(Torch(gpus=[H100]), {}, status=1)["ray"].startswith("absent")
    assert doctor(Torch(gpus=[H100] * 2), {}, status=1)["ray"].startswith("warning not installed")


def test_it_knows_every_requirement_of_the_project():
    project = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    declared = project[project.index("\ndependencies =") : project.index("[project.scripts]")]
    known = [*packages.REQUIRED, packages.RAY, *packages.EXTRAS]
    expected = {"torch==2.11.0", *(package.requirement for package in known)}
    assert set(re.findall(r'"(.+?)"', declared)) == expected


def test_the_help_lists_it(cli):
    assert re.search(r"doctor +Check Python, torch", cli("--help").out)
    assert "usage: ferl doctor" in cli("doctor", "--help").out
    assert "unrecognized" in cli("doctor", "--fix", status=2).err
