"""The convolution's tile sizes: a static table, by channel count and by whether tensor cores do the products.

Nothing is tuned at run time. The tile sets the order of the sums, so tuning could change results from run to run.
"""

from functools import cache
from typing import NamedTuple

import torch

_AMPERE = (8, 0)  # the first generation whose tensor cores Triton uses
# Of Triton's pipeline. A row's index is loaded two steps before the row, and that two steps before its product. With
# fewer, each step waits for the loads of the one before.
_STAGES = 5
_BLOCKS_PER_SM = 2  # at least, so that one multiplies while the other waits
_REGISTERS_PER_SM = 65536
_MOST_REGISTERS = 255  # for one thread


class Tile(NamedTuple):
    """One program's share of a matrix product: it adds products of `[m, k]` and `[k, n]` blocks into `[m, n]` sums.

    Attributes:
        m: Rows of the sums.
        n: Columns of the sums.
        k: How far one step goes along the axis that is summed over.
        warps: The warps of a program, whose registers hold the sums.
    """

    m: int
    n: int
    k: int
    warps: int = 4

    @property
    def options(self) -> dict[str, int]:
        """Triton's launch options."""
        if is_rocm():  # AMD's compiler refuses a limit on registers
            return {"num_warps": self.warps}
        # Left to choose its own limit, ptxas spills a few registers to fit one more block.
        threads = _BLOCKS_PER_SM * self.warps * 32
        registers = min(_REGISTERS_PER_SM // threads, _MOST_REGISTERS)
        return {"num_warps": self.warps, "num_stages": _STAGES, "maxnreg": registers}


# Keyed by whether tensor cores are used, and then by the most channels that a tile serves. The last serves the rest
# too. Without tensor cores the operands take registers, so those tiles are smaller.
TileTable = dict[bool, dict[int, Tile]]

# m output rows, n output channels, k input channels.
FORWARD: TileTable = {
    True: {16: Tile(128, 16, 16), 32: Tile(128, 32, 32), 64: Tile(64, 64, 32), 128: Tile(64, 128, 32)},
    False: {16: Tile(64, 16, 16), 32: Tile(64, 32, 16), 64: Tile(64, 64, 16, warps=8)},
}
# m input channels, n output channels, k pairs of an input and an output row.
GRADIENT: TileTable = {
    True: {16: Tile(16, 16, 64, warps=2), 32: Tile(32, 32, 64), 64: Tile(64, 64, 32)},
    False: {16: Tile(16, 16, 16, warps=2), 32: Tile(32, 32, 16), 64: Tile(64, 64, 16, warps=8)},
}


def is_rocm() -> bool:
    """Whether torch is built for AMD's GPUs, which it calls `cuda` too."""
    return torch.version.hip is not None


def _convolutions_allow_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """A GPU's compute capability, major and minor. The interpreter, on the CPU, takes the tiles of an Ampere GPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)
    return _AMPERE


def choose(table: TileTable, channels: int, operand: torch.Tensor) -> tuple[Tile, str]:
    """Chooses how to compute a product.

    Tensor cores round float32 to TF32, so they get it only if torch allows that for dense convolutions, as it does by
    default. Few of AMD's GPUs have TF32, so none gets it.

    Args:
        table: `FORWARD` or `GRADIENT`.
        channels: The number of channels to cover.
        operand: A factor of the product. Only its device and type matter.

    Returns:
        The smallest tile that covers the channels, or else the largest, and the `input_precision` for `tl.dot`.
    """
    use_tensor_cores = capability(operand.device) >= _AMPERE
    precision = "ieee"
    if use_tensor_cores and operand.dtype == torch.float32:
        if _convolutions_allow_tf32() and not is_rocm():
            precision = "tf32"
        else:
            use_tensor_cores = False

    tiles = table[use_tensor_cores]
    wide_enough = [most_channels for most_channels in tiles if most_channels >= channels]
    return tiles[min(wide_enough, default=max(tiles))], precision
