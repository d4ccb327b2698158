"""Finds the CUDA driver's functions, and loads kernels into the calling thread's context."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch

TORCH_CUDA = Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"


class Driver:
    def __init__(
        self,
        compile_image: Callable[[str], bytes],
        cuda: Path | str = "libcuda.so.1",
        torch_cuda: Path = TORCH_CUDA,
    ) -> None:
        self._compile_image = compile_image
        self._cuda, self._torch_cuda = ctypes.CDLL(str(cuda)), ctypes.CDLL(str(torch_cuda))
        self._modules: dict[str, ctypes.c_void_p] = {}

    def version(self) -> int:
        version = ctypes.c_int()
        self._call("cuDriverGetVersion", ctypes.byref(version))
        return version.value

    def function(self, source: str, name: str) -> int:
        """A kernel's handle."""
        if source not in self._modules:
            module = ctypes.c_void_p()
            self._call("cuModuleLoadData", ctypes.byref(module), self._compile_image(source))
            self._modules[source] = module
        kernel = ctypes.c_void_p()
        self._call(
            "cuModuleGetFunction", ctypes.byref(kernel), self._modules[source], name.encode()
        )
        return _address(kernel)

    def symbol(self, name: str) -> int:
        """The address of one of the driver's functions, or of torch's C interface."""
        return _address((self._cuda if name.startswith("cu") else self._torch_cuda)[name])

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._cuda[name](*arguments):
            text = ctypes.c_char_p()
            self._cuda.cuGetErrorString(status, ctypes.byref(text))
            raise RuntimeError(f"{name} failed: {(text.value or b'').decode()} ({status})")


def _address(pointer: ctypes.c_void_p | ctypes._NamedFuncPointer) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0
