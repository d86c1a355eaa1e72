"""The convolution's tile sizes: a static table, by channel count and by whether tensor cores do the products."""

from functools import cache
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """A product of [m, k] and [k, n] blocks."""

    m: int
    n: int
    k: int
    warps: int = 4

    @property
    def options(self) -> dict[str, int]:
        """Left to choose its own limit, ptxas spills a few registers to fit one more block."""
        return {"num_warps": self.warps, "maxnreg": 255}


# Keyed by the most channels that each serves; the last serves the rest too. Without tensor cores the operands take
# registers, so those tiles are smaller.
# Forward: m output rows, n output channels, k input channels.
FORWARD = {
    True: {16: Tile(128, 16, 16), 32: Tile(128, 32, 32), 64: Tile(64, 64, 32), 128: Tile(64, 128, 32)},
    False: {16: Tile(64, 16, 16), 32: Tile(64, 32, 16), 64: Tile(64, 64, 16, warps=8)},
}
# Weight gradient: m input channels, n output channels, k pairs.
GRADIENT = {
    True: {16: Tile(16, 16, 64, warps=2), 32: Tile(32, 32, 64), 64: Tile(64, 64, 32)},
    False: {16: Tile(16, 16, 16, warps=2), 32: Tile(32, 32, 16), 64: Tile(64, 64, 16, warps=8)},
}


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """The interpreter takes the tiles of an Ampere GPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)


def choose(table: dict[bool, dict[int, Tile]], channels: int, operand: torch.Tensor) -> tuple[Tile, str]:
    """The tile, and the precision for `tl.dot`. Triton uses tensor cores from Ampere on."""
    modern, single = capability(operand.device) >= (8, 0), operand.dtype == torch.float32
    tf32 = modern and single and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tiles = table[tf32 or (modern and not single)]
    return tiles[min((most for most in tiles if most >= channels), default=max(tiles))], "tf32" if tf32 else "ieee"
