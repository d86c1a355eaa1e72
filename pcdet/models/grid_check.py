"""Checks that the voxel grid fits the network, and suggests the nearest one that does."""

from collections.abc import Sequence

from pcdet.errors import ConfigError
from pcdet.models.layout import Layout
from pcdet.ops import VoxelGrid

Cells = tuple[int, int, int]


def check_grid(layout: Layout) -> None:
    """Check the grid's cells against the network's strides and the depths that it accepts.

    Args:
        layout: The last component's, which has gathered what all of them need.

    Raises:
        ConfigError: If the grid does not fit. The fix gives a range and a voxel size, either of which does.
    """
    grid = layout.grid
    fitting = _nearest_fitting_cells(layout)
    if fitting == grid.cells:
        return
    layout.needing_grid("the network")

    nx, ny, nz = grid.cells
    voxel_size = [extent / cells for extent, cells in zip(grid.extent, fitting, strict=True)]
    needs = []
    fixes = [
        f"POINT_CLOUD_RANGE: {_format(_range_for(grid, fitting))}",
        f"or keep the range, and use VOXEL_SIZE: {_format(voxel_size)}",
    ]
    if fitting[:2] != (nx, ny):
        needs.append(f"a multiple of {layout.multiple} cells along x and y")
    if layout.depths and fitting[2] != nz:
        needs.append(_describe_depths(layout.depths))
        if layout.depth_advice:
            fixes.append(f"or, for z alone, {layout.depth_advice}")
    raise ConfigError(
        f"POINT_CLOUD_RANGE {_format(grid.point_range)} and VOXEL_SIZE {_format(grid.voxel_size)} give a grid "
        f"of {nx} x {ny} x {nz} cells, but the network needs {', and '.join(needs)}",
        fix="use " + "\n       ".join(fixes),
    )


def _nearest_fitting_cells(layout: Layout) -> Cells:
    nx, ny, nz = layout.grid.cells
    depth = min(layout.depths or [nz], key=lambda accepted: abs(accepted - nz))
    return _nearest_multiple(nx, layout.multiple), _nearest_multiple(ny, layout.multiple), depth


def _nearest_multiple(cells: int, multiple: int) -> int:
    count = (cells + multiple // 2) // multiple
    return max(1, count) * multiple


def _describe_depths(depths: Sequence[int]) -> str:
    least = min(depths)
    most = max(depths)
    if least == most:
        return f"a depth of exactly {least}"
    return f"{least} to {most} cells along z"


def _range_for(grid: VoxelGrid, cells: Cells) -> list[float]:
    """The range with these cells. One that is symmetric about the sensor stays so. Any other keeps its lower end."""
    low = list(grid.point_range[:3])
    high = list(grid.point_range[3:])
    for axis in range(3):
        if cells[axis] == grid.cells[axis]:
            continue
        extent = cells[axis] * grid.voxel_size[axis]
        if low[axis] == -high[axis]:
            low[axis] = -extent / 2
        high[axis] = low[axis] + extent
    return low + high


def _format(values: Sequence[float]) -> str:
    numbers = [f"{round(value, 9):.7g}" for value in values]
    return f"[{', '.join(numbers)}]"
