"""The stage `limits`. Other stages measure them again, so that each can run alone."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from .sizes import Size
from .stages import Result

# Dense bf16 operations a second, as NVIDIA gives them for the SXM boards.
NOMINAL_PEAKS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}


def limits(size: Size, _: Path) -> Iterator[Result]:
    rate = bandwidth(size)
    text = f"{rate / 1e9:,.0f} GB/s in a copy, reads and writes together"
    yield Result("bandwidth", text, {"bytes_per_second": rate})
    rate = matrix_peak(size)
    text = f"{rate / 1e12:.0f} TFLOP/s in bf16, on random values"
    yield Result("matrix peak", text, {"operations_per_second": rate})


def bandwidth(size: Size) -> float:
    """In bytes a second."""
    source = torch.randn(size.copy_bytes // 4, device=size.device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source))


def matrix_peak(size: Size) -> float:
    """In floating-point operations a second. Zeros would multiply faster than real values do."""
    side = size.matrix_side
    a, b, product = torch.randn(3, side, side, dtype=torch.bfloat16, device=size.device)
    return 2 * side**3 / _seconds(lambda: torch.mm(a, b.T, out=product))


def utilisation(size: Size, rate: float) -> tuple[str, dict[str, float]]:
    """Sets a `rate` of operations a second against the measured peak, and any nominal one."""
    share = rate / matrix_peak(size)
    text = f"{rate / 1e12:.0f} TFLOP/s, {share:.0%} of the measured peak"
    figures = {"operations_per_second": rate, "share_of_measured_peak": share}
    if size.gpu is not None and (nominal := NOMINAL_PEAKS.get(torch.cuda.get_device_name())):
        figures["mfu"] = rate / nominal
        text += f", an MFU of {rate / nominal:.0%}"
    return text, figures


def lack_of_memory(size: Size) -> Result | None:
    """For the stages whose models have a fixed size."""
    if size.memory() >= size.least_memory:
        return None
    return Result("skipped", f"it needs a GPU of {size.least_memory / 1e9:.0f} GB")


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    """Of one call, in the best of several rounds. The first rounds wake an idle card."""
    calls, rounds = 20, []
    for _ in range(6):
        start = time.perf_counter()
        results = [work() for _ in range(calls)]
        # Reading a value waits for the device.
        results[-1].view(-1)[0].item()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / calls
