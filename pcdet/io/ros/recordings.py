"""ROS 1 bags, ROS 2 bags and MCAP files, read one cloud at a time."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.errors import DataError, PcdetError, import_extra
from pcdet.structures.geometry import Array, rotation_matrices

SUFFIXES = (".bag", ".mcap", ".db3")

_CLOUD_TYPES = ("sensor_msgs/msg/PointCloud2", "livox_ros_driver/msg/CustomMsg", "livox_ros_driver2/msg/CustomMsg")
_PACKET_ENDINGS = ("Scan", "Packet", "PacketMsg", "Packets", "UdpFrame")  # of the vendors' types
_VEHICLE_FRAMES = ("base_link", "base_footprint")
_REPAIRS = {".bag": "`rosbag reindex`", ".mcap": "`mcap recover`"}
_MOST_TOPICS_LISTED = 30

# Older ROS 2 bags carry no definitions, and these two are in no ROS distribution.
_LIVOX_MESSAGES = {
    "CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\nuint8 reflectivity\nuint8 tag\nuint8 line",
    "CustomMsg": "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\nuint8[3] rsvd\n"
    "CustomPoint[] points",
}


def is_recording(path: Path) -> bool:
    """Whether this is a bag's file, or the folder of a ROS 2 bag."""
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    return (path / "metadata.yaml").is_file() and any(any(path.glob(f"*{suffix}*")) for suffix in (".db3", ".mcap"))


def message_types(package: str, definitions: dict[str, str]) -> Any:
    """A `rosbags` type store with the standard messages of ROS 2 Humble, and with a package's further ones."""
    typesys = import_extra("rosbags.typesys", "ros", "a ROS recording")
    store = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE)
    for name, text in definitions.items():
        store.register(typesys.get_types_from_msg(text, f"{package}/msg/{name}"))
    return store


class Recording:
    """The clouds on one topic of a recording. `len` counts them.

    Args:
        path: A `.bag`, `.mcap` or `.db3` file, or a ROS 2 bag's folder.
        topic: That of the clouds. It is needed only if there are several.

    Attributes:
        path: The file or folder.
        topic: The topic, as the recording spells it.

    Raises:
        DataError: If the recording is unreadable or has no clouds, or the topic is not clear.
    """

    def __init__(self, path: Path, topic: str | None = None) -> None:
        self.path = path
        with self._opened() as reader:
            self.topic = self._choose_topic(reader.connections, topic)
            self._length = sum(connection.msgcount for connection in self._connections(reader))

    def __len__(self) -> int:
        return self._length

    def messages(self, wanted: Container[int]) -> Iterator[tuple[int, int, Any]]:
        """Yield the `wanted` clouds, each with its number from 0 and the time of its recording in nanoseconds.

        Raises:
            DataError: Where the recording is damaged, or at its end if clouds are missing.
        """
        count = 0
        with self._opened() as reader:
            for connection, recorded_at, data in reader.messages(self._connections(reader)):
                if count in wanted:
                    yield count, recorded_at, reader.deserialize(data, connection.msgtype)
                count += 1
        if count != len(self):
            raise self._damaged(f"it lists {len(self)} clouds, and has {count}")

    def mounting(self) -> tuple[str, Array] | None:
        """Find in `/tf_static` how the sensor is turned against the vehicle.

        Returns:
            The name of the vehicle's frame, and the rotation `[3, 3]` from the clouds' frame to it. That frame is
            `base_link` or `base_footprint`. None, if no static transforms lead there.
        """
        parents: dict[str, tuple[str, Any]] = {}
        with self._opened() as reader:
            static = [connection for connection in reader.connections if connection.topic.endswith("tf_static")]
            if not static:
                return None
            for connection, _, data in reader.messages(static):
                for link in reader.deserialize(data, connection.msgtype).transforms:
                    parents[link.child_frame_id.lstrip("/")] = link.header.frame_id.lstrip("/"), link.transform.rotation
            connection, _, data = next(reader.messages(self._connections(reader)))
            frame = reader.deserialize(data, connection.msgtype).header.frame_id.lstrip("/")

            rotation = np.eye(3)
            while not frame.endswith(_VEHICLE_FRAMES):
                if frame not in parents:
                    return None
                frame, turn = parents.pop(frame)  # popped, so that a loop ends
                rotation = rotation_matrices(np.array([[turn.w, turn.x, turn.y, turn.z]]))[0] @ rotation
        return frame, rotation

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        highlevel = import_extra("rosbags.highlevel", "ros", "a ROS recording")
        if not self.path.exists():
            raise DataError("no such file or folder", path=self.path, fix="give a recording")
        fallback_types = message_types("livox_ros_driver2", _LIVOX_MESSAGES)
        try:
            with highlevel.AnyReader([self.path], default_typestore=fallback_types) as reader:
                yield reader
        except (PcdetError, MemoryError):
            raise
        except Exception as error:  # damage shows as whatever the decompressor, the database or a parser raises
            raise self._damaged(f"{error!s:.200}" or type(error).__name__) from error

    def _damaged(self, detail: str) -> DataError:
        repair = _REPAIRS.get(self.path.suffix.lower(), "`ros2 bag reindex`, after `mcap recover` for MCAP files")
        problem = f"the recording is cut off or damaged ({detail})"
        return DataError(problem, path=self.path, fix=f"copy it again, or repair it with {repair}")

    def _connections(self, reader: Any) -> list[Any]:
        return [
            connection
            for connection in reader.connections
            if connection.topic == self.topic and connection.msgtype in _CLOUD_TYPES
        ]

    def _choose_topic(self, connections: list[Any], wanted: str | None) -> str:
        types = {connection.topic: connection.msgtype for connection in connections if connection.msgcount}
        clouds = sorted(topic for topic, kind in types.items() if kind in _CLOUD_TYPES)
        if not clouds:
            raise self._no_clouds(types)
        fitting = [topic for topic in clouds if wanted is None or topic.lstrip("/") == wanted.lstrip("/")]
        if len(fitting) == 1:
            return fitting[0]
        problem = "there are clouds on several topics"
        if wanted is not None:
            problem = f"there are no clouds on {wanted}"
        raise DataError(problem, path=self.path, fix=f"give --topic, with one of {', '.join(clouds)}")

    def _no_clouds(self, types: dict[str, str]) -> DataError:
        listed = ", ".join(f"{topic} ({kind})" for topic, kind in sorted(types.items())[:_MOST_TOPICS_LISTED])
        problem = f"the recording has no point clouds; its topics are: {listed or 'none'}"
        fix = "record a topic of sensor_msgs/PointCloud2"
        if any(kind.endswith(_PACKET_ENDINGS) and not kind.startswith("sensor_msgs") for kind in types.values()):
            fix = "these are raw packets: play them through the vendor's driver, and record its PointCloud2 topic"
        return DataError(problem, path=self.path, fix=fix)
