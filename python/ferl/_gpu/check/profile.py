"""The stage `profile`: what the device did in each phase of a step.

torch's profiler sees every kernel, ferl's own and those in graphs included. ferl's trace has the
phases, and its waits in the driver, which torch leaves out. Both count wall-clock microseconds.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch import profiler

from . import limits
from .sizes import Size
from .stages import Result

# By their names in ferl's trace.
PHASES = {"gen": "sampling", "update_actor": "update"}
# The categories of the events in which the device works. In a rehearsal it is the CPU.
WORK = {"cuda": ("kernel", "gpu_memcpy", "gpu_memset"), "cpu": ("cpu_op",)}
# The calls in which the host waits for the device or for memory, as copies may.
WAIT = re.compile(r"cu(da)?(\w+Synchronize|Memcpy|Malloc|HostAlloc|Free|MemCreate|MemUnmap)\w*")
TOP_KERNELS = 10
# Where `trainer.profile` writes, from the folder of a workload's model.
OWN_TRACE = "run/profile/1/driver.json"


class Event(NamedTuple):
    start: float
    end: float
    name: str
    category: str


def profile(size: Size, folder: Path) -> Iterator[Result]:
    """The second of two steps."""
    if skipped := limits.lack_of_memory(size):
        yield skipped
        return
    workload, trace = size.profiled, folder / "device.json"
    yield Result("workload", str(workload))
    workload.write_model(folder, size.device)
    activity = getattr(profiler.ProfilerActivity, size.device.upper())
    with profiler.profile(activities=[activity]) as recording:
        workload.train(folder, size.device, 2, {"trainer.profile": True})
    recording.export_chrome_trace(str(trace))
    own = read_trace(folder / OWN_TRACE)
    latest, events = {event.name: event for event in own}, sorted(own + read_trace(trace))
    for key, name in PHASES.items():
        yield from summarise(name, latest[key], events, size.device)


def read_trace(path: Path) -> list[Event]:
    """The slices of a file in Chrome's format, by their start. torch's count from a base time."""
    trace = json.loads(path.read_text(errors="replace"), strict=False)
    if isinstance(trace, list):
        trace = {"traceEvents": trace}
    base = trace.get("baseTimeNanoseconds", 0) / 1000
    return sorted(
        Event(base + e["ts"], base + e["ts"] + e["dur"], e["name"], e.get("cat", ""))
        for e in trace["traceEvents"]
        if e.get("ph") == "X"
    )


def summarise(name: str, phase: Event, events: list[Event], device: str) -> Iterator[Result]:
    inside = [
        event._replace(start=max(event.start, phase.start), end=min(event.end, phase.end))
        for event in events
        if event.start < phase.end and phase.start < event.end
    ]
    work = [event for event in inside if event.category in WORK[device]]
    if not work:
        yield Result(name, "torch's profiler saw no work on the device", passed=False)
        return
    seconds = (phase.end - phase.start) / 1e6
    idle = 1 - _covered(work) / seconds
    text = f"{seconds:.2f} s, {len(work):,} kernels and copies, the device idle for {idle:.0%}"
    yield Result(name, text, {"seconds": seconds, "launches": len(work), "idle_share": idle})
    waits = [event for event in inside if WAIT.fullmatch(event.name)]
    yield from _longest(f"{name}, wait", waits, seconds)
    yield from _longest(f"{name}, kernel", work, seconds)


def _covered(events: list[Event]) -> float:
    """The seconds in which at least one of these, which are sorted by their start, runs."""
    total = reached = 0.0
    for event in events:
        total += max(event.end - max(event.start, reached), 0)
        reached = max(reached, event.end)
    return total / 1e6


def _longest(prefix: str, events: list[Event], phase_seconds: float) -> Iterator[Result]:
    lengths = defaultdict(list)
    for event in events:
        lengths[event.name].append((event.end - event.start) / 1e6)
    for name in sorted(lengths, key=lambda name: -sum(lengths[name]))[:TOP_KERNELS]:
        calls, seconds = len(lengths[name]), sum(lengths[name])
        text = f"{seconds / phase_seconds:5.1%} in {calls:6,} calls of {name[:120]}"
        yield Result(prefix, text, {"calls": calls, "seconds": seconds})
