"""ROS messages and recordings, made with `rosbags`."""

from contextlib import contextmanager

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

ROS1 = get_typestore(Stores.ROS1_NOETIC)
ROS1.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
ROS2 = get_typestore(Stores.ROS2_HUMBLE)
START = 1_700_000_000 * 10**9
PERIOD = 10**8

_DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


def header(store, frame_id, stamp):
    fields = {"stamp": store.types["builtin_interfaces/msg/Time"](*divmod(stamp, 10**9)), "frame_id": frame_id}
    if store is ROS1:
        fields["seq"] = 0
    return store.types["std_msgs/msg/Header"](**fields)


def cloud_message(records, stamp=START, padding=0, store=ROS2):
    """A PointCloud2 of a structured array `[height, width]`, with `padding` bytes after each row."""
    height, width = records.shape
    fields = [
        store.types["sensor_msgs/msg/PointField"](name, offset, _DATATYPES[kind.str[1:]], 1)
        for name, (kind, offset) in records.dtype.fields.items()
    ]
    data = np.frombuffer(b"".join(row.tobytes() + b"\xff" * padding for row in records), np.uint8)
    step = records.dtype.itemsize
    is_big_endian = records.dtype["x"].byteorder == ">"
    layout = height, width, fields, is_big_endian, step, width * step + padding
    return store.types["sensor_msgs/msg/PointCloud2"](header(store, "lidar", stamp), *layout, data, True)


def as_records(points):
    """`[N, 4]` as one row of x, y, z and intensity."""
    return np.ascontiguousarray(points, "<f4").view([(name, "<f4") for name in ("x", "y", "z", "intensity")]).T


def static_transforms(store, links):
    """`links` are (parent, child, quaternion with w last)."""
    kind = {name.rpartition("/")[2]: value for name, value in store.types.items() if name.startswith("geometry_msgs")}
    transforms = [
        kind["TransformStamped"](
            header(store, parent, 0),
            child,
            kind["Transform"](kind["Vector3"](1.0, 0.0, 2.0), kind["Quaternion"](*turn)),
        )
        for parent, child, turn in links
    ]
    return store.types["tf2_msgs/msg/TFMessage"](transforms)


@contextmanager
def bag_writer(path):
    """Yields `write(topic, message, time)` and the type store. A folder named `*_mcap` gets that storage."""
    if path.suffix == ".bag":
        store, serialise, writer = ROS1, ROS1.serialize_ros1, rosbag1.Writer(path)
    else:
        storage = rosbag2.StoragePlugin.MCAP if path.name.endswith("_mcap") else rosbag2.StoragePlugin.SQLITE3
        store, serialise, writer = ROS2, ROS2.serialize_cdr, rosbag2.Writer(path, version=8, storage_plugin=storage)
    connections = {}

    def write(topic, message, time):
        if topic not in connections:
            connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
        writer.write(connections[topic], time, serialise(message, message.__msgtype__))

    with writer:
        yield write, store


def write_recording(path, scans, topics=("/points",), links=()):
    """Scans `[N, 4]` at 10 Hz, each recorded a millisecond after its stamp."""
    with bag_writer(path) as (write, store):
        if links:
            write("/tf_static", static_transforms(store, links), START)
        for number, points in enumerate(scans):
            stamp = START + number * PERIOD
            for topic in topics:
                write(topic, cloud_message(as_records(points), stamp, store=store), stamp + 10**6)
    return path
