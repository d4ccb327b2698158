"""CPU kernels for the CUDA-only operators that ferl calls.

torch's dispatcher hands each call over only if it suits the operator's schema. Each kernel then
makes the checks of torch's CUDA source, and compares what it returns with torch's meta kernel.
"""

import contextlib
from collections import Counter
from itertools import pairwise

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils._pytree import tree_leaves, tree_map_only

from .memory import Memory

aten = torch.ops.aten


@contextlib.contextmanager
def registered(counts: Counter, memory: Memory):
    def counted(name, kernel):
        def call(*args, **kwargs):
            counts[name] += 1
            with memory.exempt():
                results = kernel(*args, **kwargs)
            # Only the results would take a GPU's memory.
            return results if "out" in kwargs else tuple(result.clone() for result in results)

        return call

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in KERNELS.items():
            library.impl(name, counted(name, kernel), "CPU")
        yield


def on_meta(operator, *args, **kwargs) -> list[torch.Tensor]:
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return tree_leaves(operator(*args, **kwargs))


def as_meta_says(results, expected: list[torch.Tensor]):
    """`results`, in the dtypes and with the strides of the meta kernel's."""
    assert [result.shape for result in results] == [tensor.shape for tensor in expected]
    pairs = zip(expected, results, strict=True)
    return tuple(torch.empty_like(tensor, device="cpu").copy_(result) for tensor, result in pairs)


def runs(q, k, v, query_starts, key_starts, most_queries, most_keys) -> list[tuple[slice, slice]]:
    """The checks of `mha_varlen_fwd` and `mha_varlen_bwd`, and what they take on trust."""
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16
    assert q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    for x in (q, k, v):
        assert x.stride(2) == 1 and x.stride(0) % 8 == x.stride(1) % 8 == x.data_ptr() % 16 == 0
    for starts, x, most in [(query_starts, q, most_queries), (key_starts, k, most_keys)]:
        assert starts.dtype == torch.int32 and starts.is_contiguous() and len(starts) > 1
        assert starts[0] == 0 and starts[-1] == len(x) and starts.diff().max() <= most
    assert most_queries > 1, "torch would drop the causal mask and transpose the heads"
    both = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    return [(slice(*queries), slice(*keys)) for queries, keys in both]


def attend(q, k, v, scale, window_size_left=None, window_size_right=None):
    """One run: its output, logsumexp and scores, and the keys and values of each query head."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    # torch implements this bias by passing is_causal to flash attention.
    sees = causal_lower_right(len(q), len(k))._materialize()
    if window_size_left is not None:
        assert window_size_left >= 0 and window_size_right == 0
        sees = sees.triu(len(k) - len(q) - window_size_left)
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = scores.masked_fill(~sees, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v), scores.logsumexp(2), scores, k, v


def flash_forward(*args, **options):
    q, k, v, *_, dropout, is_causal, debug_mask = args
    assert (dropout, is_causal, debug_mask) == (0, True, False)
    results = [
        attend(q[i].float(), k[j].float(), v[j].float(), **options) for i, j in runs(*args[:7])
    ]
    output, log_totals = (torch.cat([result[n] for result in results], n) for n in (0, 1))
    expected = on_meta(aten._flash_attention_forward, *args, **options)
    unused = [torch.zeros(tensor.shape) for tensor in expected[2:]]
    return as_meta_says([output, log_totals, *unused], expected)


def flash_backward(*args, **options):
    d_output, q, k, v, output, log_totals, *sizes, dropout, is_causal, seed, unused = args
    assert (dropout, is_causal) == (0, True)
    assert d_output.shape == output.shape == q.shape and d_output.dtype == output.dtype == q.dtype
    assert d_output.stride(2) == output.stride(2) == 1 and log_totals.dtype == torch.float32
    assert log_totals.shape == (q.shape[1], len(q)) and log_totals.is_contiguous()
    assert seed.dtype == unused.dtype == torch.uint64
    gradients = []
    for i, j in runs(q, k, v, *sizes):
        _, _, scores, keys, values = attend(q[i].float(), k[j].float(), v[j].float(), **options)
        # Like the real one, it relies on the output and the logsumexp that it is given.
        weights, d = (scores - log_totals[:, i, None]).exp(), d_output[i].float()
        along = (d * output[i]).sum(2).T[:, :, None]
        d_scores = weights * (torch.einsum("qhd,khd->hqk", d, values) - along) * options["scale"]
        d_k, d_v = (
            torch.einsum("hqk,qhd->khd", a, b).bfloat16().unflatten(1, (k.shape[1], -1)).sum(2)
            for a, b in [(d_scores, q[i].float()), (weights, d)]
        )
        gradients.append((torch.einsum("hqk,khd->qhd", d_scores, keys), d_k, d_v))
    results = [torch.cat(parts) for parts in zip(*gradients, strict=True)]
    return as_meta_says(results, on_meta(aten._flash_attention_backward, *args, **options))


def wide_product(a, b, out_dtype, *, out):
    assert a.dtype == b.dtype == torch.bfloat16 and out_dtype == out.dtype == torch.float32
    [expected] = on_meta(aten.mm.dtype, a, b, out_dtype)
    assert (expected.shape, expected.dtype) == (out.shape, out.dtype)
    return out.copy_(a.float() @ b.float())


def add_wide_product(addend, a, b, out_dtype, *, out):
    """torch has no meta kernel for this overload, so the plain one's checks the shapes."""
    assert addend.dtype == out_dtype and on_meta(aten.addmm, addend, a.float(), b.float())
    return out.copy_(addend + wide_product(a, b, out_dtype, out=torch.empty_like(out)))


KERNELS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "mm.dtype_out": wide_product,
    "addmm.dtype_out": add_wide_product,
}
