"""Writes made-up segments in Waymo's two formats. The messages are encoded by hand, with no code of pcdet's."""

import struct
import zlib
from typing import NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.spatial.transform import Rotation

START = 1_550_000_000_000_000  # microseconds
TYPES = {"Vehicle": 1, "Pedestrian": 2, "Sign": 3, "Cyclist": 4}


def varint(value):
    groups = []
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])


def field(number, value):
    """An integer, a double, or with a length: text, bytes or a message."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    content = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(content)) + content


def doubles(number, values):
    return b"".join(field(number, float(value)) for value in np.ravel(values))


def record(content):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(content))
    return length + checksum(length) + content + checksum(content)


class Object(NamedTuple):
    name: str
    box: list
    speed: tuple = (0.0, 0.0)  # in the world
    num_points: int = 50
    difficulty: int = 0
    track_id: str = ""

    def message(self):
        x, y, z, length, width, height, heading = map(float, self.box)
        box = b"".join(map(field, range(1, 8), (x, y, z, width, length, height, heading)))
        motion = field(1, float(self.speed[0])) + field(2, float(self.speed[1]))
        values = (box, motion, TYPES.get(self.name, 0), self.track_id, self.difficulty, self.num_points)
        return b"".join(map(field, (1, 2, 3, 4, 5, 7), values))


def objects_entry(context, timestamp, label, score=None, in_zone=False):
    """One entry of an `Objects` file."""
    content = field(1, label.message()) + field(3, int(in_zone)) + field(4, context) + field(5, timestamp)
    if score is not None:
        content += varint(2 << 3 | 5) + struct.pack("<f", score)
    return field(1, content)


def pose(angles, translation):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", angles).as_matrix()
    matrix[:3, 3] = translation
    return matrix


class Laser(NamedTuple):
    number: int
    extrinsic: np.ndarray
    beams: list  # empty if they are evenly spread
    returns: list  # of images
    pixel_poses: np.ndarray | None

    def points(self, frame_pose):
        """Pixel by pixel."""
        points = []
        for image in self.returns:
            height, width, _ = image.shape
            for row, column in np.argwhere(image[..., 0] > 0):
                beam = height - 1 - row
                inclination = self.beams[beam] if self.beams else -0.4 + (beam + 0.5) / height * 0.5
                yaw = Rotation.from_matrix(self.extrinsic[:3, :3]).as_euler("xyz")[2]
                azimuth = np.pi - 2 * np.pi * (column + 0.5) / width - yaw
                ray = pose([0, -inclination, azimuth], 0) @ [image[row, column, 0], 0, 0, 1]
                point = self.extrinsic @ ray
                if self.pixel_poses is not None:
                    then = self.pixel_poses[row, column].astype(float)
                    point = np.linalg.inv(frame_pose) @ pose(then[:3], then[3:]) @ point
                points.append([*point[:3], *image[row, column, 1:]])
        return points


class Frame(NamedTuple):
    timestamp: int
    pose: np.ndarray
    lasers: list
    objects: list

    def points(self):
        return np.array([point for laser in self.lasers for point in laser.points(self.pose)])


def random_frames(count, seed=0, top_shape=(8, 40), side_shape=(4, 10), sides=1):
    """A vehicle that drives and turns 2 km from the origin. Half of its pixels' first returns have a point."""
    rng = np.random.default_rng(seed)

    def image(shape, share):
        values = rng.uniform([2, 0, 0, 0], [6, 3, 1, 1], (*shape, 4)).astype(np.float32)
        values[..., 3] = np.where(values[..., 3] < 0.1, 1, -1)
        values[rng.random(shape) > share] = -1
        return values

    frames = []
    for number in range(count):
        state = np.array([0.01, -0.02, 1 + 0.05 * number, 2000 + number, -500, 30])
        sweep = np.linspace(-0.5, 0.5, top_shape[1])[:, None] * [0.001, 0.002, 0.05, 1, 0, 0]
        pixel_poses = np.broadcast_to(state + sweep, (*top_shape, 6)).astype(np.float32)
        beams = np.linspace(-0.3, 0.04, top_shape[0]).tolist()
        top_returns = [image(top_shape, 0.9), image(top_shape, 0.08)]
        lasers = [Laser(1, pose([0, 0.01, 2.58], [1.4, 0, 2.2]), beams, top_returns, pixel_poses)]
        for side in range(sides):
            returns = [image(side_shape, max(0.03, 20 / np.prod(side_shape))), image(side_shape, 0)]
            lasers.append(Laser(2 + side, pose([0, 0, 1.5 * side], [4, 0, 0.7]), [], returns, None))
        objects = [
            Object("Vehicle", [4, 1, 1.2, 4.5, 2, 2, 0.3], (3, 4), 60, 0, "car"),
            Object("Pedestrian", [-2, 2 + 0.1 * number, 1, 1, 0.8, 1.8, -1], (0, 1), 4, 0, "walker"),
            Object("Cyclist", [1, -3, 1, 2, 1, 1.8, 2], (1, 0), 0, 2, "hidden"),
            Object("unknown", [9, 9, 1, 1, 1, 1, 0]),
        ]
        frames.append(Frame(START + 100_003 * number, pose(state[:3], state[3:]), lasers, objects))
    return frames


def frame_record(context, frame):
    """With the calibrations in another order than the lasers, and a field that pcdet does not know."""

    def matrix(values):
        shape = b"".join(field(1, size) for size in values.shape)
        return zlib.compress(field(1, values.astype("<f4").tobytes()) + field(2, shape))

    calibrations = b""
    lasers = b""
    for laser in frame.lasers:
        spread = doubles(2, laser.beams) + field(3, -0.4) + field(4, 0.1)
        calibrations = field(3, field(1, laser.number) + spread + field(5, doubles(1, laser.extrinsic))) + calibrations
        first, second = (field(2, matrix(image)) for image in laser.returns)
        if laser.pixel_poses is not None:
            first += field(4, matrix(laser.pixel_poses))
        lasers += field(5, field(1, laser.number) + field(2, first) + field(3, second))
    labels = b"".join(field(6, label.message()) for label in frame.objects)
    head = field(1, field(1, context) + calibrations) + field(2, frame.timestamp) + field(3, doubles(1, frame.pose))
    return record(head + field(4, b"an image") + lasers + labels)


def write_tfrecord(folder, context, frames):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"segment-{context}_with_camera_labels.tfrecord"
    with path.open("wb") as file:
        file.writelines(frame_record(context, frame) for frame in frames)
    return path


def write_parquet(folder, context, frames):
    """With the rows of the images in reverse."""
    tables = {name: [] for name in ("lidar", "lidar_pose", "lidar_calibration", "vehicle_pose", "lidar_box")}

    def add(table, component, keys, values):
        row = {f"key.{name}": value for name, value in keys.items()}
        tables[table].append(row | {f"[{component}Component].{name}": value for name, value in values.items()})

    def image(number, values):
        return {f"range_image_return{number}.values": values.ravel(), f"range_image_return{number}.shape": values.shape}

    for laser in frames[0].lasers:
        beams = {"values": laser.beams or None, "min": -0.4, "max": 0.1}
        values = {f"beam_inclination.{name}": value for name, value in beams.items()}
        values["extrinsic.transform"] = laser.extrinsic.ravel()
        add("lidar_calibration", "LiDARCalibration", {"laser_name": laser.number}, values)
    for frame in reversed(frames):
        time = {"frame_timestamp_micros": frame.timestamp}
        add("vehicle_pose", "VehiclePose", time, {"world_from_vehicle.transform": frame.pose.ravel()})
        for laser in reversed(frame.lasers):
            keys = time | {"laser_name": laser.number}
            add("lidar", "LiDAR", keys, image(1, laser.returns[0]) | image(2, laser.returns[1]))
            if laser.pixel_poses is not None:
                add("lidar_pose", "LiDARPose", keys, image(1, laser.pixel_poses))
        for label in frame.objects:
            names = [f"box.{part}.{axis}" for part in ("center", "size") for axis in "xyz"]
            values = dict(zip([*names, "box.heading", "speed.x", "speed.y"], [*label.box, *label.speed], strict=True))
            values = {name: float(value) for name, value in values.items()}
            values |= {"type": TYPES.get(label.name, 0), "num_lidar_points_in_box": label.num_points}
            values["difficulty_level.detection"] = label.difficulty or None
            add("lidar_box", "LiDARBox", time | {"laser_object_id": label.track_id}, values)

    for name, rows in tables.items():
        if rows:
            (folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist(rows), folder / name / f"{context}.parquet")
    return folder / "lidar" / f"{context}.parquet"
