"""`ferl gpu-check` on the emulator, at reduced sizes: python -m support.rehearsal [ARGUMENTS].

Only the GPU, the sizes and the time allowed are replaced. Each stage still has its own process.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import ferl
from ferl._gpu import check
from ferl._gpu.check import process
from ferl._gpu.check.pictures import VisionShape, VisionWorkload
from ferl._gpu.check.shape import Shape
from ferl._gpu.check.sizes import FAMILIES, SEEING, KernelShape, Size
from ferl._gpu.check.variants import HybridShape, MoeShape
from ferl._gpu.check.workload import Workload
from support.emulator import EmulatedGpu, Toolchain

HEADS = (2, 1, 16)
LLAMA, QWEN2, QWEN3 = (
    Shape(shape.family, 64, 32, 64, 2, HEADS, shape.is_tied) for shape in FAMILIES
)
VARIANTS = [
    MoeShape("Qwen3Moe", 64, 32, 16, 2, HEADS, experts=4, top_k=3),
    HybridShape("Qwen3_5", 64, 32, 64, 2, (2, 1, 64), delta_heads=(2, 4, 16)),
]
IMAGES = (((3, 2),), ((3, 2),), ((5, 2), (2, 3)), ())
VISION = [
    VisionShape(shape.family, 64, 32, 64, 2, HEADS, shape.is_tied, (2, 8)) for shape in SEEING
]
STEP = Workload(QWEN2, (5,) * 2, 4, 4)
TINY = Size(
    device="cpu",
    kernel_shapes=[KernelShape(True, HEADS)],
    copy_bytes=2**14,
    matrix_side=32,
    families=[Workload(shape, (40, 2), 4, 12, 8) for shape in (LLAMA, QWEN2, QWEN3)],
    methods=Workload(QWEN3, (9, 2), 4, 8, 8),
    preempted=Workload(QWEN3, (40, 2), 4, 8, 16),
    vision=[VisionWorkload(shape, (4, 4, 6, 3), 4, 8, 8, IMAGES) for shape in VISION],
    learning=Workload(QWEN2, (5,) * 4, 8, 4),
    learning_steps=20,
    decoder=LLAMA,
    rows=(1, 3),
    contexts=(40,),
    passes=2,
    step=STEP,
    profiled=STEP,
    learner=QWEN3,
    learner_tokens=48,
    filling=Workload(QWEN2, (5,) * 2, 4, 64, 4),
    least_memory=0,
    given_memory=1_200_000,
)


@contextlib.contextmanager
def emulated(toolchain: Path, **faults: str):
    """Within it, the check runs on the emulator. `faults` names a fault for any of its stages."""
    program = (
        f"from support import rehearsal; rehearsal.serve({json.dumps(str(toolchain))}, {faults})"
    )
    places = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[1])]
    with (
        mock.patch.object(process, "COMMAND", [sys.executable, "-c", program]),
        mock.patch.object(check, "describe_gpu", lambda: {"GPU": "emulated"}),
        mock.patch.object(check, "SECONDS", 10 * check.SECONDS),
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(places)),
    ):
        yield


# What each kernel then begins with.
STATEMENTS = {"crash": "__builtin_abort();", "illegal address": "*(volatile int*)8 = 0;"}
HANGING = "The launch never returns."


def hang(*_) -> None:
    print(HANGING, file=sys.stderr, flush=True)
    time.sleep(1e6)


def serve(toolchain: str, faults: dict[str, str]) -> None:
    """A stage's process."""
    name, scratch = sys.argv[1], Path(sys.argv[2])
    gpu = EmulatedGpu(Toolchain(Path(toolchain)), scratch / "cache")
    if statement := STATEMENTS.get(faults.get(name)):
        head = re.compile(r"^KERNEL [^{]*\{", re.M)
        gpu.edit = lambda source: head.sub(rf"\g<0> {statement}", source)
    is_hanging = faults.get(name) == "hang"
    with gpu.installed(), gpu.watching(hang) if is_hanging else contextlib.nullcontext():
        process.serve(name, scratch, TINY)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, emulated(Path(folder)):
        # Once, and not in every stage's process.
        Toolchain(Path(folder))
        sys.exit(ferl.cli(["gpu-check", *sys.argv[1:]]))
