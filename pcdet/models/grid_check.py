"""Checks that the voxel grid fits the network, and finds the nearest one that does."""

from collections.abc import Sequence

from pcdet.errors import ConfigError
from pcdet.models.component import Layout
from pcdet.ops import VoxelGrid


def check_grid(layout: Layout) -> None:
    """`layout` is the last component's, which has gathered what all of them need."""
    grid, (nx, ny, nz) = layout.grid, layout.grid.cells
    fitting = (_nearest_multiple(nx, layout.multiple), _nearest_multiple(ny, layout.multiple), _depth(layout, nz))
    if fitting == grid.cells:
        return
    needs, fixes = [], [f"POINT_CLOUD_RANGE: {_format(_range_for(grid, fitting))}"]
    sizes = [extent / cells for extent, cells in zip(grid.extent, fitting, strict=True)]
    fixes.append(f"or keep the range, and use VOXEL_SIZE: {_format(sizes)}")
    if fitting[:2] != (nx, ny):
        needs.append(f"a multiple of {layout.multiple} cells along x and y")
    if layout.depths and fitting[2] != nz:
        least, most = min(layout.depths), max(layout.depths)
        needs.append(f"{least} to {most} cells along z" if least < most else f"a depth of exactly {least}")
        fixes += [f"or, for z alone, {layout.depth_advice}"] if layout.depth_advice else []
    raise ConfigError(
        f"POINT_CLOUD_RANGE {_format(grid.point_range)} and VOXEL_SIZE {_format(grid.voxel_size)} give a grid "
        f"of {nx} x {ny} x {nz} cells, but the network needs {', and '.join(needs)}",
        fix="use " + "\n       ".join(fixes),
    )


def _nearest_multiple(cells: int, multiple: int) -> int:
    return max(1, (cells + multiple // 2) // multiple) * multiple


def _depth(layout: Layout, cells: int) -> int:
    return min(layout.depths or [cells], key=lambda depth: abs(depth - cells))


def _range_for(grid: VoxelGrid, cells: Sequence[int]) -> list[float]:
    """A range that is symmetric about the sensor stays so. Any other keeps its lower end."""
    bounds = list(grid.point_range)
    for axis, (count, size) in enumerate(zip(cells, grid.voxel_size, strict=True)):
        if count != grid.cells[axis]:
            bounds[axis] = -count * size / 2 if bounds[axis] == -bounds[axis + 3] else bounds[axis]
            bounds[axis + 3] = bounds[axis] + count * size
    return bounds


def _format(values: Sequence[float]) -> str:
    return f"[{', '.join(f'{round(value, 9):.7g}' for value in values)}]"
