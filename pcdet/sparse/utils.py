"""spconv's voxeliser, on `pcdet.ops.voxelize`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.ops import VoxelGrid, voxelize
from pcdet.ops.reference.tables import keys_within
from pcdet.ops.transfers import constant


class PointToVoxel:
    """Sorts a scan's points into voxels, on the device of the points. A point that is not finite is left out.

    Args:
        vsize_xyz: A voxel's size along x, y and z, in metres.
        coors_range_xyz: The lowest x, y and z of the grid, then the highest, in metres.
        num_point_features: The columns of a point, x, y and z included.
        max_num_voxels: The most voxels. Those of the first points are kept.
        max_num_points_per_voxel: The most points in a voxel. The first are kept.
        device: spconv's, and has no effect.

    Attributes:
        grid_size: The number of cells along z, y and x.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | None = None,
    ) -> None:
        self._grid = VoxelGrid(tuple(map(float, coors_range_xyz)), tuple(map(float, vsize_xyz)))
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        self.grid_size = list(reversed(self._grid.cells))

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Voxelise one scan.

        Args:
            pc: `[N, num_point_features]`, with x, y and z first.
            clear_voxels: spconv's, and has no effect: nothing is left over from an earlier scan.
            empty_mean: Whether a voxel's spare rows hold the mean of its points, and not zeros.

        Returns:
            The voxels' points `[V, max_num_points_per_voxel, num_point_features]`, their cells as int32 `[V, 3]` of
            z, y and x, and int32 `[V]` counts of their points.

        Raises:
            ValueError: If the points have another number of columns.
        """
        if pc.shape[1:] != (self.num_point_features,):
            raise ValueError(f"the points must have shape [N, {self.num_point_features}], not {list(pc.shape)}")
        points, cells, counts = voxelize(pc, self._grid, self.max_num_points_per_voxel, self.max_num_voxels)
        if empty_mean:
            is_point = torch.arange(points.shape[1], device=pc.device) < counts[:, None]
            points = points.where(is_point[..., None], points.sum(1, keepdim=True) / counts[:, None, None])
        return points, cells, counts

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Like a call, and also says which voxel each point lies in.

        Args:
            pc: As for a call.
            clear_voxels: As for a call.
            empty_mean: As for a call.

        Returns:
            The three results of a call, and int64 `[N]`: each point's voxel, even if that was full, or -1.
        """
        points, cells, counts = self(pc, clear_voxels, empty_mean)
        pc = pc.detach().float()
        low, size = constant([self._grid.point_range[:3], self._grid.voxel_size], like=pc)
        position = ((pc[:, :3] - low) / size).floor().clamp(-1, max(self.grid_size))
        point_keys = self._keys(position.where(pc.isfinite().all(1, keepdim=True), -1).flip(1))

        voxel_keys, order = self._keys(cells).sort()
        place = torch.searchsorted(voxel_keys, point_keys)
        is_found = functional.pad(voxel_keys, (0, 1), value=-2)[place] == point_keys  # a search can end past the last
        return points, cells, counts, functional.pad(order, (0, 1))[place].where(is_found, -1)

    def _keys(self, cells: Tensor) -> Tensor:
        """Of `[N, 3]` cells by z, y and x. One outside the grid has -1."""
        z, y, x = cells.long().unbind(1)
        return keys_within(torch.zeros_like(z), [z, y, x], tuple(self.grid_size))


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Give each point the result of its voxel.

    Args:
        seg_res_features: `[V, ...]`.
        pc_voxel_id: `[N]`, from `PointToVoxel.generate_voxel_with_id`.
        invalid_value: For the points that lie in no voxel.

    Returns:
        `[N, ...]`.
    """
    last_row = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, last_row])[pc_voxel_id.to(seg_res_features.device)]
