"""A convolution whose windows tile its input, as one matrix product.

torch's own is many times slower for such a wide kernel, above all in three dimensions.
"""

from functools import partial

from torch import Tensor, nn

_Convolution = nn.Conv2d | nn.Conv3d


def adopt_patch_embedding(module: nn.Module) -> None:
    """Leaves the module alone unless it is such a convolution."""
    if not isinstance(module, _Convolution) or type(module) not in (nn.Conv2d, nn.Conv3d):
        return
    is_unpadded = module.padding == "valid" or not any(module.padding)
    is_dense = module.groups == 1 and set(module.dilation) == {1}
    if module.stride == module.kernel_size and is_unpadded and is_dense:
        module.forward = partial(_embed, module)  # type: ignore[method-assign]


def _embed(module: _Convolution, pixels: Tensor) -> Tensor:
    """From [B, C, *sides] to [B, outputs, *(patches along each side)]."""
    for axis, size in enumerate(module.kernel_size, 2):
        pixels = pixels.unfold(axis, size, size)
    axes = len(module.kernel_size)
    patches = pixels.movedim(1, 1 + axes).flatten(1 + axes)
    return nn.functional.linear(patches, module.weight.flatten(1), module.bias).movedim(-1, 1)
