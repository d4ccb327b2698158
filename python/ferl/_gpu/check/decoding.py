"""The stages `decode` and `attention`. Their timing loops are in `crates/worker/src/timing.rs`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import _native
from . import limits
from .sizes import Size
from .stages import Result, guarded

# The share of the card's memory for weights, keys and values.
USABLE = 0.85


def decode(size: Size, folder: Path) -> Iterator[Result]:
    """The sampler's whole pass, host included, with as many of the model's layers as fit."""
    shape, bandwidth, peak = size.decoder, limits.bandwidth(size), limits.matrix_peak(size)

    def measure(name: str, rows: int, context: int) -> Iterator[Result]:
        layer_bytes = 2 * shape.layer_parameters + rows * context * shape.kv_bytes
        room = USABLE * size.memory() - 2 * 2 * shape.head_parameters
        if (layers := min(shape.layers, int(room / layer_bytes))) < 1:
            yield Result(name, "skipped, since not even one layer fits")
            return
        dataclasses.replace(shape, layers=layers).write_config(folder)
        seconds = _native.time_decode(size.gpu, folder, rows, context, size.passes)
        read = (layers * layer_bytes + 2 * shape.head_parameters) / seconds / bandwidth
        parameters = layers * shape.layer_parameters + shape.head_parameters
        multiplied = 2 * rows * parameters / seconds / peak
        yield Result(
            name,
            f"{seconds * 1e3:6.2f} ms with {layers:2} layers, {read:4.0%} of the bandwidth, "
            f"{multiplied:4.0%} of the matrix peak",
            {"rows": rows, "context": context, "layers": layers, "seconds": seconds}
            | {"share_of_bandwidth": read, "share_of_measured_peak": multiplied},
        )

    yield Result("aim", "70% of the bandwidth on an H100")
    yield from _each_case(size, measure)


def attention(size: Size, _: Path) -> Iterator[Result]:
    """One layer's. torch's is flash attention, on keys and values that lie in one piece."""
    shape, bandwidth = size.decoder, limits.bandwidth(size)

    def measure(name: str, rows: int, context: int) -> Iterator[Result]:
        layer_bytes = rows * context * shape.kv_bytes
        if layer_bytes > USABLE * size.memory():
            yield Result(name, "skipped, since it does not fit")
            return
        # Going through several layers keeps a small one from staying in the L2 cache.
        layers = min(max(size.copy_bytes // layer_bytes, 1), shape.layers)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            ours, theirs = _native.time_attention(size.gpu, shape.heads, layers, rows, context)
        share = layer_bytes / ours / bandwidth
        yield Result(
            name,
            f"{ours * 1e6:6.0f} us, {share:4.0%} of the bandwidth; torch {theirs * 1e6:6.0f} us",
            {"rows": rows, "context": context, "seconds": ours, "torch_seconds": theirs}
            | {"share_of_bandwidth": share},
        )

    yield from _each_case(size, measure)


def _each_case(
    size: Size, measure: Callable[[str, int, int], Iterator[Result]]
) -> Iterator[Result]:
    for context, rows in itertools.product(size.contexts, size.rows):
        name = f"{rows:3} rows x {context:5} tokens"
        torch.cuda.empty_cache()
        yield from guarded(name, measure(name, rows, context))
