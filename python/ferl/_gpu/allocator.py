"""Settings of torch's caching allocator."""

import os

import torch

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def avoid_fragmentation() -> None:
    """Turns on expandable segments for later allocations, unless the user configured the allocator.

    The KV pool and the activations take turns in the same memory. With expandable segments torch
    gives back each free page, where one small tensor would otherwise hold on to a large block.
    They are known to break collectives that a CUDA graph captures, and ferl captures none.
    """
    if not any(os.environ.get(name) for name in _VARIABLES):
        # torch reads the variables only once, and may have done so already.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
