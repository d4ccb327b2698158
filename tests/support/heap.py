"""What a process holds, as its allocators count it. Its resident size also counts what is free."""

import ctypes
import gc
import os
import sys

# glibc has it from 2.33 on.
mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if mallinfo:
    mallinfo.restype = type(
        "Mallinfo", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]}
    )
MAPPED, IN_USE = 4, 7


def holdings() -> dict[str, int]:
    gc.collect()
    sizes = mallinfo().sizes
    return {
        "bytes": sizes[MAPPED] + sizes[IN_USE],
        "objects": sys.getallocatedblocks(),
        "threads": len(os.listdir("/proc/self/task")),
        "files": len(os.listdir("/proc/self/fd")),
    }
