"""The size of each parameter, whose growth shows a divergence: its root mean square, with a floor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

# A bias starts at 0, and may well reach 1. Without a floor, that would be infinite growth.
_LEAST_VECTOR_SIZE = 1.0
_LEAST_MATRIX_SIZE = 0.03


def weight_norms(parameters: Sequence[nn.Parameter]) -> Tensor:
    """`[P]`: each parameter's L2 norm, on the device."""
    return torch.stack(torch._foreach_norm(tuple(parameters)))


def sizes_from_norms(parameters: Sequence[nn.Parameter], norms: Sequence[float]) -> list[float]:
    """Each parameter's size, from the `weight_norms` that have been read to the host."""
    return [_size(parameter, norm) for parameter, norm in zip(parameters, norms, strict=True)]


@torch.no_grad()
def read_weight_sizes(parameters: Sequence[nn.Parameter]) -> list[float]:
    """The sizes, with a host read of their own. Within a step they come with the reduction instead."""
    return sizes_from_norms(parameters, weight_norms(parameters).tolist())


def _size(parameter: Tensor, norm: float) -> float:
    root_mean_square = norm / math.sqrt(max(1, parameter.numel()))
    # With the arguments in this order, `max` keeps a NaN.
    if parameter.ndim > 1:
        return max(root_mean_square, _LEAST_MATRIX_SIZE)
    return max(root_mean_square, _LEAST_VECTOR_SIZE)
