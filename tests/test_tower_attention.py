"""Both ways in which a tower attends within its images or windows, against a dense mask."""

import pytest
import torch

from ferl._tower import attention

BOUNDS = torch.tensor([0, 4, 64, 68, 69, 73])


def in_batches(qkv: torch.Tensor) -> torch.Tensor:
    return attention._by_length(qkv, BOUNDS, 0.3)


def in_the_kernel(qkv: torch.Tensor) -> torch.Tensor:
    return attention._on_cpu(*qkv.permute(1, 2, 0, 3)[:, None], BOUNDS, 0.3)[0]


@pytest.mark.parametrize("attend", [in_batches, in_the_kernel])
def test_a_patch_sees_all_of_its_own_run(attend):
    torch.manual_seed(0)
    qkv, d_y = torch.randn(73, 3, 2, 8, requires_grad=True), torch.randn(73, 2, 8)
    run = torch.bucketize(torch.arange(73), BOUNDS, right=True)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *qkv.permute(1, 2, 0, 3), attn_mask=run[:, None] == run, scale=0.3
    ).transpose(0, 1)
    actual = attend(qkv)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, qkv, d_y) for y in (actual, expected)))
