"""A GPU on the host, so that ferl's CUDA code runs on CPU tensors.

Only what NVIDIA and torch supply is replaced: the driver (driver.cpp), graph capture (graph.py),
the allocator (allocator.cpp) and the CUDA-only operators (operators.py). The kernels' source is
compiled as C++, unchanged.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from ferl._gpu import Gpu
from ferl._gpu.driver import Driver
from ferl._tower.batches import PIXEL_VALUES

from . import operators
from .graph import Graph
from .log import Call, Log, Operators
from .memory import Memory

HERE = Path(__file__).parent
TORCH = Path(torch.__file__).parent
CUDA_HEADERS = TORCH.with_name("nvidia") / "cu13" / "include"


class Toolchain:
    """Builds the driver, and each module once."""

    def __init__(self, folder: Path):
        self.folder = folder
        source = (HERE / "driver.cpp").read_text()
        self.driver = self._build(source, "-O2", "-U_FORTIFY_SOURCE", f"-I{CUDA_HEADERS}", "-ldl")
        source, libraries = (HERE / "allocator.cpp").read_text(), TORCH / "lib"
        self.memory = Memory(self._build(source, f"-I{TORCH}/include", f"-L{libraries}", "-lc10"))

    @functools.cache  # noqa: B019
    def module(self, source: str) -> Path:
        names = set(re.findall(r"^KERNEL .*?(\w+)\(", source, re.M))
        exports = [f"EXPORT({name})" for name in sorted(names)]
        whole = "\n".join([(HERE / "cuda_on_host.h").read_text(), source, *exports])
        # As on a GPU, a misaligned address is fatal.
        traps = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
        flags = ["-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-Wl,-Bsymbolic", *traps]
        return self._build(whole, *flags, "-x", "none", self.driver)

    def _build(self, source: str, *flags) -> Path:
        library = self.folder / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
        if library.exists():  # Another process built it.
            return library
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-o", library]
        result = subprocess.run(
            [*command, f"-I{HERE}", "-x", "c++", "-", *flags],
            input=source,
            capture_output=True,
            text=True,
        )
        if result.returncode != 0:
            raise RuntimeError(f"it does not compile: {result.stderr}")
        return library


class EmulatedGpu(Gpu):
    def __init__(self, toolchain: Toolchain, cache: Path):
        self._toolchain, self.cache = toolchain, cache
        self.is_used = True
        # The card's bytes, and how many of them it reports free. See also `holding`.
        self.total = self.free = 1 << 34
        self.memory = toolchain.memory
        # Changes a kernel's source before it is compiled.
        self.edit = lambda source: source
        self.sources: set[str] = set()
        self.counts: Counter[str] = Counter()
        # The launches and operators of each graph that was captured.
        self.graphs: list[list[Call]] = []
        self._log = Log(toolchain.driver)

    @contextlib.contextmanager
    def installed(self):
        """While `is_used`, a worker on the CPU takes the GPU's path."""
        opener = mock.patch("ferl._gpu.open_gpu", lambda _: self if self.is_used else None)
        with (
            opener,
            mock.patch.dict(PIXEL_VALUES, cpu=PIXEL_VALUES["cuda"]),
            operators.registered(self.counts, self.memory),
            self.memory.installed(),
        ):
            yield self

    def driver(self) -> Driver:
        return Driver(self._compile, self._toolchain.driver, self._toolchain.driver)

    def _compile(self, source: str) -> bytes:
        self.sources.add(source)
        return bytes(self._toolchain.module(self.edit(source)))

    def properties(self):
        return f"emulator {self.driver().version()}", 1, self.total, self.cache

    def free_memory(self) -> int:
        return max(0, min(self.free, self.memory.state.capacity - self.memory.state.reserved))

    def take_peak_memory(self) -> tuple[int, int]:
        return self.memory.take_peaks()

    @contextlib.contextmanager
    def holding(self, capacity: int):
        """Counts tensors from now on, and fails the allocation that would pass `capacity` bytes.

        It gives the allocator's state, in which a test may change `capacity` at any time.
        """
        self.memory.forget_tensors()
        self.memory.state.capacity = capacity
        try:
            yield self.memory.state
        finally:
            self.memory.forget_tensors()

    @contextlib.contextmanager
    def logging(self, *, operators: bool = False):
        """Gives the list of calls so far. Logging torch's operators is slow."""
        mode = Operators(self._log) if operators else contextlib.nullcontext()
        with self._log.into([]) as calls, mode:
            yield calls

    def empty_cache(self) -> None:
        self.counts["empty_cache"] += 1

    @contextlib.contextmanager
    def watching(self, is_out_of_memory=lambda kernel, blocks, launches: False):
        """Counts the launches of each kernel, and fails those for which the function is true."""
        launches = Counter()

        @ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_uint)
        def watch(name: bytes, blocks: int) -> bool:
            fails = is_out_of_memory(name.decode(), blocks, launches)
            launches["failures" if fails else name.decode()] += 1
            return fails

        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(self._toolchain.driver), "is_out_of_memory")
        hook.value = ctypes.cast(watch, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            hook.value = None

    def aside(self):
        return contextlib.nullcontext()

    def recording(self) -> Graph:
        graph = Graph(self._toolchain.driver, self.counts, self._log, self.memory)
        self.graphs.append(graph.nodes)
        return graph
