"""VirConv's input (Wu et al., 2023): a scan together with the pixels of a completed depth map, as points.

A file is float16 `[N, 8]`: x, y, z, ten times the reflectance, a third of each colour, and a tag that tells real
points from virtual ones. That is the form of VirConv's own files, which are therefore read in place.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from pcdet.console import log
from pcdet.datasets.cache.parallel import read_all
from pcdet.datasets.cache.store import prepared
from pcdet.datasets.kitti.camera import KittiCamera
from pcdet.datasets.kitti.infos import Frame, Infos
from pcdet.datasets.kitti.preparation import frame_file
from pcdet.datasets.scene import finite_points
from pcdet.errors import DataError
from pcdet.io.images import read_image
from pcdet.io.points import read_scan
from pcdet.io.scans import read_cloud
from pcdet.structures.geometry import Array, first_in_each_cell, transform_points

VIRTUAL = 1  # the two values of the tag
REAL = 2
FEATURES = ("x", "y", "z", "intensity", "red", "green", "blue", "tag")
FOLDER = "velodyne_depth"
_REFLECTANCE_FACTOR = 10
_COLOUR_DIVISOR = 3
_DEPTH_UNIT = 1 / 256  # metres, in a 16-bit PNG
_MAX_HEIGHT = 1.0  # metres above the LiDAR
_MIN_POLAR_ANGLE = 1.5  # radians from +z
_ANGULAR_CELL = 0.002  # radians


def read_virtual_scan(path: Path) -> Array:
    """Read a file as float32 `[N, 8]`, with the reflectance back from 0 to 1.

    Raises:
        DataError: If it is unreadable, or has another number of columns.
    """
    cloud = read_cloud(path)
    columns = 3 + len(cloud.fields)
    if columns != len(FEATURES):
        problem = f"the file has {columns} values for each point, not {len(FEATURES)}"
        fix = f"give {', '.join(FEATURES)}; or remove {FOLDER}/, and pcdet makes them"
        raise DataError(problem, path=path, fix=fix)
    return as_model_input(np.column_stack([cloud.xyz, *cloud.fields.values()]))


def as_model_input(stored: Array) -> Array:
    """Copy points `[N, 8]` as a file holds them to float32, with the reflectance back from 0 to 1."""
    points = stored.astype(np.float32)
    points[:, 3] /= _REFLECTANCE_FACTOR
    return points


def virtual_folders(root: Path, split: str, infos: Infos, depth_maps: str | None) -> dict[str, Path]:
    """Find a split's files: VirConv's own if they exist and no maps are named, or else prepared ones.

    Args:
        root: The data set's folder.
        split: The split's name.
        infos: Its frames.
        depth_maps: The folder of depth maps. Without it, the depth is completed from the scans.

    Returns:
        The folder of `.npy` files for `training`, `testing` or both.
    """
    subsets = sorted(set(infos.subsets.tolist()))
    if depth_maps is None:
        if all((root / subset / FOLDER).is_dir() for subset in subsets):
            return {subset: root / subset / FOLDER for subset in subsets}
        log.warning(
            "With no DEPTH_MAPS, the virtual points come from the scan itself, by a classical completion. "
            "That is weaker than the paper's input, for which a network also saw the image."
        )
    folder = _prepare(root, split, infos, depth_maps)
    return {subset: folder / subset for subset in subsets}


def _prepare(root: Path, split: str, infos: Infos, depth_maps: str | None) -> Path:
    frames = list(infos)

    def depth_file(frame: Frame) -> Path | None:
        if not depth_maps:
            return None
        return root / frame.subset / Path(depth_maps).expanduser() / f"{frame.frame_id}.png"

    def make(target: Path) -> None:
        def write(frame: Frame) -> None:
            points = _frame_points(root / frame.subset, frame, depth_file(frame))
            (target / frame.subset).mkdir(exist_ok=True)
            np.save(target / frame.subset / f"{frame.frame_id}.npy", points)

        read_all(write, frames, f"Making the virtual points of {split}")

    inputs = []
    for frame in frames:
        inputs += [frame_file(root / frame.subset, kind, frame.frame_id) for kind in ("velodyne", "calib", "image_2")]
    inputs += [file for file in map(depth_file, frames) if file is not None]
    return prepared(root, f"virtual_{split}", [infos.frame_ids.tolist(), depth_maps], inputs, make)


def _frame_points(folder: Path, frame: Frame, depth_file: Path | None) -> Array:
    """The content of a frame's file: its real points, then its virtual ones."""
    scan = finite_points(read_scan(frame_file(folder, "velodyne", frame.frame_id), 4))
    if not frame.camera.has_image_size:
        raise DataError(
            "virtual points need the images, for their size at least", path=folder, fix="restore the images"
        )
    width, height = frame.camera.image_size
    depth = None
    if depth_file is not None:
        depth = _read_depth(depth_file, width, height)
    image_file = frame_file(folder, "image_2", frame.frame_id)
    if image_file.is_file():
        image = read_image(image_file)
    else:
        image = np.zeros((height, width, 3))
    return with_virtual_points(scan, frame.camera, image, depth)


def with_virtual_points(scan: Array, camera: KittiCamera, image: Array, depth: Array | None = None) -> Array:
    """Add a virtual point for each pixel that has a depth.

    Args:
        scan: `[N, 4]`: x, y, z and reflectance.
        camera: The frame's calibration.
        image: RGB `[height, width, 3]`.
        depth: `[height, width]` in metres, 0 where unknown. By default it is completed from the scan.

    Returns:
        float16 `[N + virtual points, 8]`, with the columns of `FEATURES`.
    """
    if depth is None:
        depth = complete_depth(scan, camera)
    no_colours = np.zeros((len(scan), 3))
    real = np.column_stack([scan[:, :3], _REFLECTANCE_FACTOR * scan[:, 3], no_colours, np.full(len(scan), REAL)])

    xyz, (rows, columns) = back_project(depth, camera)
    no_reflectance = np.zeros(len(xyz))
    colours = image[rows, columns] / _COLOUR_DIVISOR
    virtual = np.column_stack([xyz, no_reflectance, colours, np.full(len(xyz), VIRTUAL)])
    return np.concatenate([real, virtual]).astype(np.float16)


def _read_png(path: Path) -> Array:
    try:
        with Image.open(path, formats=("PNG",)) as image:
            return np.asarray(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise DataError("the image is missing or damaged", path=path, fix="restore it") from error


def _read_depth(path: Path, width: int, height: int) -> Array:
    """`[height, width]` metres, 0 where unknown. A smaller map is the usual crop: at the bottom, and centred."""
    stored = _read_png(path)
    if stored.ndim != 2 or stored.itemsize < 2 or stored.shape[0] > height or stored.shape[1] > width:
        problem = f"a depth map is a 16-bit grey PNG of at most {width} x {height} pixels"
        raise DataError(problem, path=path, fix="save 256 times the depth in metres")
    top = height - stored.shape[0]
    spare_columns = width - stored.shape[1]
    left = round(spare_columns / 2)
    right = spare_columns - left
    return np.pad(stored * _DEPTH_UNIT, ((top, 0), (left, right)))


def complete_depth(points: Array, camera: KittiCamera) -> Array:
    """Make a dense depth map from a scan alone. A hole takes the nearest surface around it, in three rounds.

    Args:
        points: `[N, 3 or more]` in the LiDAR frame.
        camera: The frame's calibration.

    Returns:
        float32 `[height, width]` in metres, 0 where unknown.
    """
    from scipy import ndimage  # slow to import

    projected = transform_points(camera.image_from_lidar, points[camera.sees(points), :3])
    pixels = (projected[:, :2] / projected[:, 2:]).astype(int)
    columns, rows = pixels.clip(0, camera.image_size - 1).T
    # In inverse depth a hole is 0 and the nearest surface is the maximum, so a maximum filter does the filling.
    inverse_depth = np.zeros(camera.image_size[::-1], np.float32)
    np.maximum.at(inverse_depth, (rows, columns), 1 / projected[:, 2])
    for window in ((3, 3), (5, 5), (5, 3)):
        inverse_depth = np.where(inverse_depth > 0, inverse_depth, ndimage.maximum_filter(inverse_depth, window))
    return np.divide(1, inverse_depth, out=np.zeros_like(inverse_depth), where=inverse_depth > 0)


def back_project(depth: Array, camera: KittiCamera) -> tuple[Array, Array]:
    """Turn a depth map into points. High ones are dropped, and each cell of azimuth and polar angle keeps its lowest.

    Args:
        depth: `[height, width]` in metres, 0 where unknown.
        camera: The frame's calibration.

    Returns:
        The points `[N, 3]` in the LiDAR frame, and the rows and columns `[2, N]` of their pixels.
    """
    pixels = np.array(np.nonzero(depth))
    rows, columns = pixels
    pixel_centres = np.column_stack([columns + 0.5, rows + 0.5, np.ones(len(rows))])
    lidar_from_image = np.linalg.inv(np.vstack([camera.image_from_lidar, [0, 0, 0, 1]]))
    xyz = transform_points(lidar_from_image, pixel_centres * depth[rows, columns, None])

    polar = np.arctan2(np.hypot(xyz[:, 0], xyz[:, 1]), xyz[:, 2])
    azimuth = np.arctan2(xyz[:, 1], xyz[:, 0])
    low = np.flatnonzero((xyz[:, 2] < _MAX_HEIGHT) & (polar > _MIN_POLAR_ANGLE))
    lowest_first = low[np.argsort(xyz[low, 2], kind="stable")]
    firsts = first_in_each_cell(azimuth[lowest_first] / _ANGULAR_CELL, polar[lowest_first] / _ANGULAR_CELL)
    kept = lowest_first[firsts]
    return xyz[kept], pixels[:, kept]
