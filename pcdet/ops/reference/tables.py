"""Neighbour tables, by working out the key of every tap. `pcdet.ops.window` explains keys, taps and tables."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pcdet.ops.window import Shape, Window, decode_keys, encode_keys


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    """The sorted keys of the outputs that read any of `keys`: for each input and tap, solve for the output."""
    batch, *inputs = decode_keys(keys, shape)[..., None].unbind(1)
    outputs = []
    for position, offset, stride in zip(inputs, _tap_offsets(window, keys.device), window.stride, strict=True):
        scaled = position - offset
        outputs.append((scaled // stride).where(scaled % stride == 0, -1))
    return distinct_keys(keys_within(batch, outputs, window.output_shape(shape)))


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    """int32 `[outputs, taps]`: a binary search among `keys` for the input of each output and tap."""
    if len(keys) == 0:
        return torch.full((len(out_keys), window.taps), -1, dtype=torch.int32, device=keys.device)
    wanted = keys_under_taps(out_keys, out_shape, shape, window)
    rows = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    return rows.where(keys[rows] == wanted, -1).int()


def transpose_table(table: Tensor, input_rows: int) -> Tensor:
    """`[output row, tap] -> input row` becomes `[input row, tap] -> output row`."""
    output_rows = torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None].expand_as(table)
    spare_row = input_rows  # takes the absent pairs
    transposed = table.new_full((input_rows + 1, table.shape[1]), -1)
    transposed.scatter_(0, table.long().where(table >= 0, spare_row), output_rows)
    return transposed[:spare_row]


def keys_under_taps(out_keys: Tensor, out_shape: Shape, shape: Shape, window: Window) -> Tensor:
    """`[outputs, taps]`: the key of the input cell that each tap reads, or -1 outside the input's grid, `shape`."""
    batch, *outputs = decode_keys(out_keys, out_shape)[..., None].unbind(1)
    inputs = []
    for position, offset, stride in zip(outputs, _tap_offsets(window, out_keys.device), window.stride, strict=True):
        inputs.append(position * stride + offset)
    return keys_within(batch, inputs, shape)


def distinct_keys(candidates: Tensor) -> Tensor:
    """Sorted, and without -1. With one of those certain to be present, dropping it needs no second host read."""
    return pad(candidates.flatten(), (1, 0), value=-1).unique()[1:]


def keys_within(batch: Tensor, position: list[Tensor], shape: Shape) -> Tensor:
    """The keys of positions z, y, x, with -1 for one outside the grid."""
    inside_by_axis = [(axis >= 0) & (axis < size) for axis, size in zip(position, shape, strict=True)]
    z, y, x = position
    return encode_keys(batch, z, y, x, shape).where(torch.stack(inside_by_axis).all(0), -1)


def _tap_offsets(window: Window, device: torch.device) -> list[Tensor]:
    """For z, y and x: `[taps]` offsets from output * stride to the input that each tap reads."""
    offsets = []
    for kernel, padding, dilation in zip(window.kernel, window.padding, window.dilation, strict=True):
        offsets.append(torch.arange(kernel, device=device) * dilation - padding)
    return [axis.flatten() for axis in torch.meshgrid(*offsets, indexing="ij")]
