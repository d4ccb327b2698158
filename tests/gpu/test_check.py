"""`ferl gpu-check`, on the emulator and at a tiny size."""

import dataclasses
import importlib
import json
import re
import sys

import pytest
import torch

from ferl._gpu import check
from ferl._gpu.check import oracle, profile
from ferl._gpu.check.pictures import VisionWorkload
from ferl._gpu.check.process import NATIVE_STACK, STOPPING, StageProcess
from ferl._gpu.check.sizes import FULL_SIZE
from ferl._gpu.check.stages import STAGES
from support import rehearsal
from support.rehearsal import TINY

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def run_here(name: str, folder, size=TINY) -> dict:
    stage = getattr(importlib.import_module(f"{check.__name__}.{STAGES[name].module}"), name)
    return {result.name: result for result in stage(size, folder)}


def failures(results: dict) -> list[str]:
    return [f"{name}: {result.text}" for name, result in results.items() if not result.passed]


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("kernels", "bf16, 2 and 1 heads of 16"),
        ("limits", "matrix peak"),
        ("families", "Qwen3, actor's worst tensor"),
        ("methods", "resume, actor's AdamW step"),
        ("learning", "mean score"),
        ("decode", "  3 rows x    40 tokens"),
        ("attention", "  3 rows x    40 tokens"),
        ("step", "gradient norm"),
        ("baseline", "step"),
        ("learner", "gradient norm"),
        ("memory", "updating"),
        ("profile", "update, kernel"),
    ],
)
def test_each_stage_passes(gpu, tmp_path, name, last):
    results = run_here(name, tmp_path)
    assert not failures(results) and list(results)[-1] == last and results[last].figures


@pytest.mark.slow
@pytest.mark.parametrize("shape", rehearsal.VARIANTS, ids=lambda shape: shape.family)
def test_the_families_with_experts_and_with_states_pass(gpu, tmp_path, shape):
    workload = dataclasses.replace(TINY.families[0], shape=shape)
    results = run_here("families", tmp_path, dataclasses.replace(TINY, families=[workload]))
    assert not failures(results) and len(results) == 3


def test_a_step_on_images_passes_with_the_towers_gradient(gpu, tmp_path):
    results = run_here("vision", tmp_path)
    assert not failures(results) and len(results) == 8
    assert results["Qwen3VL, actor's tower's gradient"].figures["bf16_error"] < 0.1


@pytest.mark.slow
def test_the_vision_stage_notices_two_images_taken_for_each_other(gpu, tmp_path):
    class Swapped(VisionWorkload):
        def tower_inputs(self, folder):
            first, second, *others = super().tower_inputs(folder)
            return [second, first, *others]

    size = dataclasses.replace(TINY, vision=[Swapped(**vars(TINY.vision[0]))])
    assert len(failures(run_here("vision", tmp_path, size))) == 4


def test_the_staleness_stage_passes_and_would_notice_the_weights_of_another_version(
    gpu, tmp_path, monkeypatch
):
    versioned, gaps = oracle.versioned_log_probs, []

    def also_a_step_behind(samples, actors, *options):
        right = versioned(samples, actors, *options)
        gaps.append((right - versioned(samples, [actors[0], *actors], *options)).abs().max())
        return right

    monkeypatch.setattr(oracle, "versioned_log_probs", also_a_step_behind)
    results = run_here("staleness", tmp_path)
    _, log_probs = results.values()
    assert not failures(results) and gaps[0] > 4 * log_probs.figures["bf16_error"]


def test_the_vision_stage_is_skipped_without_its_packages(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    [(name, result)] = run_here("vision", tmp_path).items()
    assert name == "skipped" and result.passed and "ferl[vision] (torchvision" in result.text


def test_a_wrong_kernel_fails_its_stage(gpu, tmp_path):
    gpu.edit = lambda source: source.replace("/ width + eps", "/ width")
    assert any("RMS norm" in failure for failure in failures(run_here("kernels", tmp_path)))


def test_a_fault_that_the_self_check_misses_fails_against_transformers(gpu, tmp_path):
    gpu.cache = tmp_path / "verdicts"
    gpu.edit = lambda source: source.replace("(1 - open)", "(width == 64 ? 0 : 1 - open)")
    size = dataclasses.replace(TINY, families=TINY.families[:1])
    assert not failures(run_here("kernels", tmp_path))
    results = run_here("families", tmp_path, size)
    assert [result.passed for result in results.values()] == [True, False, False]


def test_the_other_stages_report_after_a_hang_a_crash_and_an_illegal_address(
    gpu, toolchain, cli, tmp_path, monkeypatch
):
    ends_within, seen_while_hanging = StageProcess.ends_within, {}

    def with_the_deadline_once_it_hangs(process, seconds):
        """However slow the machine is."""
        if process.name == "kernels" and not seen_while_hanging:
            while rehearsal.HANGING not in process._log.read_text():
                assert not ends_within(process, 0.1)
            seen_while_hanging.update(json.loads((tmp_path / "r.json").read_text()))
            return ends_within(process, 0.1)
        is_dumping = seconds == STOPPING[NATIVE_STACK]
        return ends_within(process, 300 if is_dumping else seconds)

    monkeypatch.setattr(StageProcess, "ends_within", with_the_deadline_once_it_hangs)
    names = ["learner", "step", "learning", "limits", "kernels"]
    faults = {"kernels": "hang", "learning": "crash", "step": "illegal address"}
    with rehearsal.emulated(toolchain.folder, **faults):
        output = cli("gpu-check", *names, "--report", tmp_path / "r.txt", status=1)

    text, report = (tmp_path / "r.txt").read_text(), json.loads((tmp_path / "r.json").read_text())
    assert output.out == text and report["passed"] is False
    assert re.search(
        r"\nFAILED kernels: it did not end within \d+ s"
        r"\nFAILED learning: .* signal 6 \(Aborted\)"
        r"\nFAILED step: .* signal 11 \(Segmentation fault\)\n$",
        text,
    )
    hung = "\n".join(report["stages"]["kernels"]["log"])
    assert re.search(r'basics.py", line \d+ in kernels', hung) and "ferl_kernels::cuda" in hung
    assert "in learning" in text and "in step" in text and "sequences of 48 tokens" in text
    assert [stage["status"] for stage in report["stages"].values()].count("passed") == 2
    assert report["stages"]["limits"]["results"][0]["figures"]["bytes_per_second"] > 0
    statuses = [stage["status"] for stage in seen_while_hanging["stages"].values()]
    assert statuses == ["running", *["waiting"] * 4]


def test_a_waiting_stage_ends_with_its_parent_and_leaves_no_files(gpu, toolchain, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with rehearsal.emulated(toolchain.folder):
        child = StageProcess("limits", scratch)._child
    assert child.communicate(timeout=300)[0] == b"" and not scratch.exists()


def test_each_stage_keeps_its_share_though_all_before_it_hang():
    names, left = list(STAGES), check.SECONDS
    for turn, name in enumerate(names):
        assert check.time_for(names[turn:], left) >= STAGES[name].seconds - 1e-6
        left -= check.time_for(names[turn:], left)
    assert left == pytest.approx(0) and check.SECONDS <= 8 * 60 - 30


def test_the_help_and_the_error_for_an_unknown_stage_list_the_stages(cli, tmp_path):
    listed = ", ".join(STAGES)
    assert listed in " ".join(cli("gpu-check", "--help").out.split())
    error = " ".join(cli("gpu-check", "limits", "speed", status=1).err.split())
    assert "there is no stage `speed`" in error and listed in error


def test_a_profile_of_cuda_gives_the_idle_share_the_waits_and_the_top_kernels(tmp_path):
    slices = [
        ("kernel", "before", -50, 20),
        ("kernel", "gemm", -10, 30),
        ("cuda_runtime", "cudaLaunchKernel", 5, 5),
        ("kernel", "gemm", 40, 30),
        ("gpu_memcpy", "Memcpy DtoH", 60, 20),
        ("cuda_driver", "cuEventSynchronize", 45, 35),
    ]
    events = [{"ph": "X", "cat": c, "name": n, "ts": t, "dur": d} for c, n, t, d in slices]
    trace = {"baseTimeNanoseconds": 7_000_000, "traceEvents": [{"ph": "M"}, *events]}
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    phase, events = (
        profile.Event(7000, 7100, "gen", ""),
        profile.read_trace(tmp_path / "trace.json"),
    )
    whole, *parts = profile.summarise("sampling", phase, events, "cuda")
    assert whole.figures["idle_share"] == pytest.approx(0.4)
    assert [" ".join(part.text.split()) for part in parts] == [
        "35.0% in 1 calls of cuEventSynchronize",
        "50.0% in 2 calls of gemm",
        "20.0% in 1 calls of Memcpy DtoH",
    ]


def test_the_count_of_operations_is_about_six_for_each_weight_and_token():
    tokens, weights = 64 * (256 + 8 * 256), 1.54e9
    assert FULL_SIZE.step.update_operations() == pytest.approx(6 * tokens * weights, rel=0.04)


@without_gpu
def test_a_stage_at_its_full_size_reports_an_error_of_cuda(tmp_path):
    results = []
    assert StageProcess("kernels", tmp_path).run(300, results.append).cause is None
    assert not results[-1].passed and re.search("NVIDIA|CUDA", results[-1].text)


@without_gpu
def test_without_a_gpu_the_command_says_so(cli, tmp_path):
    assert "no GPU found" in cli("gpu-check", status=1).err
    assert not list(tmp_path.iterdir())
