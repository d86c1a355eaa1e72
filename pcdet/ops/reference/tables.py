import torch
from torch import Tensor

from pcdet.ops.window import Shape, Window, decode_keys, encode_keys


def _tap_offsets(window: Window, device: torch.device) -> list[Tensor]:
    """For z, y and x: `[taps]` offsets from o * stride to the input that each tap reads."""
    axes = [torch.arange(k, device=device) * d - p for k, _, p, d in zip(*window, strict=True)]
    return [axis.flatten() for axis in torch.meshgrid(*axes, indexing="ij")]


def _keys_within(batch: Tensor, position: list[Tensor], shape: Shape) -> Tensor:
    """Keys, with -1 for a position outside the grid."""
    inside = torch.stack([(p >= 0) & (p < n) for p, n in zip(position, shape, strict=True)]).all(0)
    return encode_keys(batch, position[0], position[1], position[2], shape).where(inside, -1)


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    batch, *position = decode_keys(keys, shape)[..., None].unbind(1)
    scaled = [p - offset for p, offset in zip(position, _tap_offsets(window, keys.device), strict=True)]
    outputs = [(p // s).where(p % s == 0, -1) for p, s in zip(scaled, window.stride, strict=True)]
    candidates = _keys_within(batch, outputs, window.output_shape(shape)).flatten()
    # With a -1 certain to be present, dropping it needs no second host read.
    return torch.nn.functional.pad(candidates, (1, 0), value=-1).unique()[1:]


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    if len(keys) == 0:
        return torch.full((len(out_keys), window.taps), -1, dtype=torch.int32, device=keys.device)
    batch, *position = decode_keys(out_keys, out_shape)[..., None].unbind(1)
    offsets = _tap_offsets(window, keys.device)
    inputs = [p * s + offset for p, s, offset in zip(position, window.stride, offsets, strict=True)]
    wanted = _keys_within(batch, inputs, shape)
    rows = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    return rows.where(keys[rows] == wanted, -1).int()


def transpose_table(table: Tensor, input_rows: int) -> Tensor:
    outputs = torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None].expand_as(table)
    spare = input_rows  # a last row takes the absent pairs
    transposed = table.new_full((input_rows + 1, table.shape[1]), -1)
    return transposed.scatter_(0, table.long().where(table >= 0, spare), outputs)[:spare]
