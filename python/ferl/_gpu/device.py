"""The Python half of `ferl_kernels::cuda::Torch`."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch

from .allocator import avoid_fragmentation
from .driver import Driver
from .nvrtc import compile_cubin


@functools.cache
def _driver(index: int) -> Driver:
    """Its kernels stay loaded for later runs in this process."""
    major, minor = torch.cuda.get_device_capability(index)
    return Driver(lambda source: compile_cubin(source, f"sm_{major}{minor}"))


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    """The default stream cannot be captured. cuBLAS keeps a workspace for each other one."""
    return torch.cuda.Stream(index)  # type: ignore[no-untyped-call]


class Gpu:
    def __init__(self, index: int) -> None:
        self._index = index
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        avoid_fragmentation()
        torch.cuda.set_device(index)
        # The driver's calls need a current context, and the first real call makes one.
        torch.cuda.synchronize()

    def driver(self) -> Driver:
        return _driver(self._index)

    def properties(self) -> tuple[str, int, int, Path]:
        """The fields of Rust's `Properties`."""
        gpu = torch.cuda.get_device_properties(self._index)
        identity = (
            f"{gpu.name} (sm_{gpu.major}{gpu.minor}), driver {self.driver().version()}, "
            f"torch {torch.__version__}"
        )
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return identity, gpu.multi_processor_count, gpu.total_memory, Path(cache, "ferl", "gpu")

    def function(self, source: str, name: str) -> int:
        return self.driver().function(source, name)

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached

    def take_peak_memory(self) -> tuple[int, int]:
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        return peaks

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def warn(self, text: str) -> None:
        print(f"warning: {text}", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Work goes to the stream that is captured, and overlaps no other."""
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(self._index)):
            try:
                yield
            finally:
                torch.cuda.synchronize()

    @contextlib.contextmanager
    def recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Within `aside`. Graphs run one at a time, so those that are alive share their memory."""
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self._graphs), None)
        # By default a call on any thread, such as NCCL's watchdog, would spoil the capture.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()
        self._graphs.add(graph)
