"""Small made-up downloads of Waymo, Argoverse 2 and ONCE, and the sources and commands that read them.

In the last two, the vehicle drives past points and objects that are fixed in the world, or move at a known velocity.
"""

import numpy as np
import pyarrow as pa
from pyarrow import feather
from scipy.spatial.transform import Rotation

from harness.label_tools import save
from harness.runs import ROOT
from harness.waymo_files import pose, random_frames, write_tfrecord
from pcdet.config import load_config
from pcdet.experiment import Experiment

CONFIGS = {
    "waymo": ROOT / "cfgs" / "waymo_models" / "centerpoint.yaml",
    "argoverse2": ROOT / "cfgs" / "argo2_models" / "cbgs_voxel01_voxelnext.yaml",
    "once": ROOT / "cfgs" / "once_models" / "second.yaml",
}
SMALL_RANGES = {
    "waymo": "[-6.4, -6.4, -2, 6.4, 6.4, 4]",
    "argoverse2": "[-6.4, -6.4, -4, 6.4, 6.4, 4]",
    "once": "[-6.4, -6.4, -5, 6.4, 6.4, 3]",
}
WORLD_POINTS = np.random.default_rng(0).uniform([95, 45, -1], [105, 55, 1], (400, 3))
VELOCITY = np.array([2.0, -1.0, 0])  # of the moving object, in the world
ARGOVERSE2_START = 315_966_265_259_836_001  # nanoseconds; a float would round it


def source_of(config_file, root, training=True, **keys):
    """The keys are those of DATA_CONFIG. With SEQUENCE_CONFIG, the feature lists get their time."""
    config = load_config(config_file)
    config.DATA_CONFIG.update({"DATA_PATH": str(root), "SAMPLED_INTERVAL": {}} | keys)
    if "SEQUENCE_CONFIG" in keys and "POINT_FEATURE_ENCODING" not in keys:
        features = ["x", "y", "z", "intensity", *["elongation"] * ("waymo" in str(config_file)), "timestamp"]
        config.DATA_CONFIG.POINT_FEATURE_ENCODING = {"src_feature_list": features, "used_feature_list": features}
    return Experiment(config, config_file).source(training)


def vehicle_pose(seconds):
    return pose([0, 0, 0.5 + 0.2 * seconds], [100 + 2 * seconds, 50, 0])


def seen_at(seconds, world_points):
    return (world_points - vehicle_pose(seconds)[:3, 3]) @ vehicle_pose(seconds)[:3, :3]


def boxes_at(seconds):
    """`[2, 7]`: a moving vehicle, and a standing pedestrian."""
    centres = seen_at(seconds, np.array([[102, 52, 0] + VELOCITY * seconds, [98, 47, 0]]))
    return np.column_stack([centres, [[4, 2, 1.8], [1, 1, 1.8]], np.array([0.3, -2]) - 0.2 * seconds])


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    feather.write_feather(pa.table(columns), path)


def argoverse2_columns(boxes):
    names = ("tx_m", "ty_m", "tz_m", "length_m", "width_m", "height_m", "qx", "qy", "qz", "qw")
    quaternions = Rotation.from_euler("z", boxes[:, 6:]).as_quat()
    return dict(zip(names, np.column_stack([boxes[:, :6], quaternions]).T, strict=True))


def write_argoverse2_log(log, sweeps=3, labelled=True):
    """Its drivable area is the square from (80, 30) to (120, 70), and a far corner that widens the raster."""
    seconds = 0.1 * np.arange(sweeps)
    times = ARGOVERSE2_START + 100_000_000 * np.arange(sweeps)
    for time, second in zip(times, seconds, strict=True):
        columns = dict(zip("xyz", seen_at(second, WORLD_POINTS).T.astype(np.float16), strict=True))
        write_table(log / f"sensors/lidar/{time}.feather", columns | {"intensity": np.full(400, 200, np.uint8)})
    poses = np.array([[100 + 2 * second, 50, 0, 1, 1, 1, 0.5 + 0.2 * second] for second in seconds])
    write_table(log / "city_SE3_egovehicle.feather", {"timestamp_ns": times} | argoverse2_columns(poses))

    squares = [[(80, 30), (120, 30), (120, 70), (80, 70)], [(140, 90), (141, 90), (141, 91), (140, 91)]]
    areas = [{"area_boundary": [{"x": x, "y": y, "z": 0} for x, y in square]} for square in squares]
    save(log / "map" / "log_map_archive_a.json", {"drivable_areas": dict(enumerate(areas))})
    if labelled:
        boxes = np.concatenate([[*boxes_at(second), [9, 9, 0, 1, 1, 1, 0]] for second in seconds])
        others = {"category": ["REGULAR_VEHICLE", "PEDESTRIAN", "DOG"], "num_interior_pts": [9, 2, 0]}
        others = {name: values * sweeps for name, values in (others | {"track_uuid": ["a", "b", "c"]}).items()}
        write_table(log / "annotations.feather", {"timestamp_ns": times.repeat(3)} | argoverse2_columns(boxes) | others)


def write_once_sequence(root, name, labelled=True):
    """Four frames, of which the second has no labels and the third an empty list."""
    frames = []
    for number in range(4):
        seconds = 0.5 * number
        frame_id = str(1_616_000_000_000 + 10_000 * int(name) + 500 * number)
        matrix = vehicle_pose(seconds)
        frame = {"frame_id": frame_id, "pose": [*Rotation.from_matrix(matrix[:3, :3]).as_quat(), *matrix[:3, 3]]}
        if labelled and number != 1:
            count = 2 * (number != 2)
            frame["annos"] = {"names": ["Car", "Pedestrian"][:count], "boxes_3d": boxes_at(seconds)[:count].tolist()}
        frames.append(frame)
        scan = root / "data" / name / "lidar_roof" / f"{frame_id}.bin"
        scan.parent.mkdir(parents=True, exist_ok=True)
        np.column_stack([seen_at(seconds, WORLD_POINTS), np.full(400, 0.5)]).astype("<f4").tofile(scan)
    save(root / "data" / name / f"{name}.json", {"frames": frames})


def write_download(name, root):
    """A recording for each of the splits train, val and test."""
    for number, (split, folder) in enumerate({"train": "training", "val": "validation", "test": "testing"}.items()):
        labelled = split != "test"
        if name == "waymo":
            frames = [frame._replace(objects=frame.objects * labelled) for frame in random_frames(4, seed=number)]
            write_tfrecord(root / folder, f"{number}_100_120", frames)
        if name == "argoverse2":
            write_argoverse2_log(root / "sensor" / split / f"log-{number}", labelled=labelled)
        if name == "once":
            write_once_sequence(root, f"00000{number}", labelled)
            save(root / "ImageSets" / f"{split}.txt", str(number))
    return root
