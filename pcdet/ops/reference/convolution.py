import torch
from torch import Tensor


def _with_zero_row(features: Tensor) -> Tensor:
    """Row -1 reads as zeros. Half precision is widened, so that sums are kept in float32."""
    return torch.nn.functional.pad(features, (0, 0, 0, 1)).to(torch.promote_types(features.dtype, torch.float32))


def convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    padded = _with_zero_row(features)
    output = padded.new_zeros(len(table), weight.shape[2])
    for rows, matrix in zip(table.unbind(1), weight.to(padded.dtype), strict=True):
        output.addmm_(padded[rows], matrix)
    return output.to(features.dtype)


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    padded = _with_zero_row(features)
    gradient = gradient.to(padded.dtype)
    return torch.stack([padded[rows].T @ gradient for rows in table.unbind(1)]).to(features.dtype)
