"""VirConv's input: a scan together with the pixels of a completed depth map, as points.

A file is float16 `[N, 8]`: x, y, z, ten times the reflectance, a third of each colour, and a tag.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from pcdet.console import log
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.datasets.cache.store import prepared
from pcdet.datasets.kitti.camera import Camera
from pcdet.datasets.kitti.infos import Frame, Infos
from pcdet.datasets.kitti.preparation import frame_file
from pcdet.datasets.scene import finite_points
from pcdet.errors import DataError, raise_together
from pcdet.io.points import read_scan
from pcdet.io.scans import read_cloud
from pcdet.structures.geometry import Array, first_in_each_cell, transform_points

VIRTUAL, REAL = 1, 2
FEATURES = ("x", "y", "z", "intensity", "red", "green", "blue", "tag")
FOLDER = "velodyne_depth"
_HIGHEST, _LEAST_POLAR_ANGLE, _ANGULAR_CELL = 1.0, 1.5, 0.002  # metres, radians from +z, radians
_DEPTH_UNIT = 1 / 256  # metres, in a 16-bit PNG


def read_virtual_scan(path: Path) -> Array:
    """float32 `[N, 8]`, with the reflectance back from 0 to 1."""
    cloud = read_cloud(path)
    if len(cloud.fields) != len(FEATURES) - 3:
        problem = f"the file has {3 + len(cloud.fields)} values for each point, not {len(FEATURES)}"
        raise DataError(
            problem, path=path, fix=f"give {', '.join(FEATURES)}; or remove {FOLDER}/, and pcdet makes them"
        )
    points = np.column_stack([cloud.xyz, *cloud.fields.values()]).astype(np.float32)
    points[:, 3] /= 10
    return points


def virtual_folders(root: Path, split: str, infos: Infos, depth_maps: str | None) -> dict[str, Path]:
    """For `training` and `testing`, where the files are: VirConv's own if they exist and no maps are named."""
    subsets = sorted(set(infos.subsets.tolist()))
    if depth_maps is None and all((root / subset / FOLDER).is_dir() for subset in subsets):
        return {subset: root / subset / FOLDER for subset in subsets}
    if depth_maps is None:
        log.warning(
            "With no DEPTH_MAPS, the virtual points come from the scan itself, by a classical completion. "
            "That is weaker than the paper's input, for which a network also saw the image."
        )

    def depth_file(frame: Frame) -> Path | None:
        return root / frame.subset / Path(depth_maps).expanduser() / f"{frame.frame_id}.png" if depth_maps else None

    def make(target: Path) -> None:
        def write(frame: Frame) -> DataError | None:
            try:
                points = _frame_points(root / frame.subset, frame, depth_file(frame))
            except DataError as error:
                return error
            (target / frame.subset).mkdir(exist_ok=True)
            np.save(target / frame.subset / f"{frame.frame_id}.npy", points)
            return None

        raise_together(list(filter(None, in_parallel(write, frames, f"Making the virtual points of {split}"))))

    frames = list(infos)
    files = [
        frame_file(root / own.subset, kind, own.frame_id) for own in frames for kind in ("velodyne", "calib", "image_2")
    ]
    folder = prepared(
        root,
        f"virtual_{split}",
        [infos.frame_ids.tolist(), depth_maps],
        [*files, *filter(None, map(depth_file, frames))],
        make,
    )
    return {subset: folder / subset for subset in subsets}


def _frame_points(folder: Path, frame: Frame, depth_file: Path | None) -> Array:
    scan = finite_points(read_scan(frame_file(folder, "velodyne", frame.frame_id), 4))
    width, height = frame.camera.image_size
    depth = _read_depth(depth_file, width, height) if depth_file else complete_depth(scan, frame.camera)
    image = frame_file(folder, "image_2", frame.frame_id)
    colours = _read_image(image, "RGB") if image.is_file() else np.zeros((height, width, 3))
    xyz, (rows, columns) = back_project(depth, frame.camera)
    virtual = np.column_stack([xyz, np.zeros(len(xyz)), colours[rows, columns] / 3, np.full(len(xyz), VIRTUAL)])
    real = np.column_stack([scan[:, :3], 10 * scan[:, 3], np.zeros((len(scan), 3)), np.full(len(scan), REAL)])
    return np.concatenate([real, virtual]).astype(np.float16)


def _read_image(path: Path, mode: str | None = None) -> Array:
    try:
        with Image.open(path, formats=("PNG",)) as image:
            return np.asarray(image.convert(mode) if mode else image)
    except (OSError, Image.DecompressionBombError) as error:
        raise DataError("the image is missing or damaged", path=path, fix="restore it") from error


def _read_depth(path: Path, width: int, height: int) -> Array:
    """`[height, width]` metres, 0 where unknown. A smaller map is the usual crop: at the bottom, and centred."""
    stored = _read_image(path)
    if stored.ndim != 2 or stored.itemsize < 2 or stored.shape[0] > height or stored.shape[1] > width:
        problem = f"a depth map is a 16-bit grey PNG of at most {width} x {height} pixels"
        raise DataError(problem, path=path, fix="save 256 times the depth in metres")
    spare = width - stored.shape[1]
    return np.pad(stored * _DEPTH_UNIT, ((height - len(stored), 0), (round(spare / 2), spare - round(spare / 2))))


def complete_depth(points: Array, camera: Camera) -> Array:
    """`[height, width]` metres, 0 where unknown. Holes take their nearest surface, from ever wider windows."""
    from scipy import ndimage  # slow to import

    seen = transform_points(camera.image_from_lidar, points[camera.sees(points), :3])
    columns, rows = (seen[:, :2] / seen[:, 2:]).astype(int).clip(0, camera.image_size - 1).T
    nearness = np.zeros(camera.image_size[::-1], np.float32)
    np.maximum.at(nearness, (rows, columns), 1 / seen[:, 2])
    for window in ((3, 3), (5, 5), (5, 3)):
        nearness = np.where(nearness > 0, nearness, ndimage.maximum_filter(nearness, window))
    return np.divide(1, nearness, out=np.zeros_like(nearness), where=nearness > 0)


def back_project(depth: Array, camera: Camera) -> tuple[Array, Array]:
    """Points `[N, 3]` in the LiDAR frame, and their pixels `[2, N]`. Each angular cell keeps its lowest."""
    rows, columns = pixels = np.array(np.nonzero(depth))
    seen = np.column_stack([columns + 0.5, rows + 0.5, np.ones(len(rows))]) * depth[rows, columns, None]
    xyz = transform_points(np.linalg.inv(np.vstack([camera.image_from_lidar, [0, 0, 0, 1]])), seen)
    polar, azimuth = np.arctan2(np.hypot(xyz[:, 0], xyz[:, 1]), xyz[:, 2]), np.arctan2(xyz[:, 1], xyz[:, 0])
    order = np.flatnonzero((xyz[:, 2] < _HIGHEST) & (polar > _LEAST_POLAR_ANGLE))
    order = order[np.argsort(xyz[order, 2], kind="stable")]
    kept = order[first_in_each_cell(azimuth[order] / _ANGULAR_CELL, polar[order] / _ANGULAR_CELL)]
    return xyz[kept], pixels[:, kept]
