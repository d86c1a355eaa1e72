"""OpenLABEL's coordinate systems. A cuboid may be given in any of them, and pcdet needs it in its scan's."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdet.datasets.label_formats.base import JsonObject
from pcdet.errors import DataError, first_few
from pcdet.structures.geometry import Array, rotation_matrices

_MAX_SYSTEMS = 1000


class CoordinateSystems:
    """The tree of a file's coordinate systems, with the poses that are fixed."""

    def __init__(self, content: JsonObject, path: Path) -> None:
        self._path = path
        self._systems = content.get("coordinate_systems", {})
        if len(self._systems) > _MAX_SYSTEMS:
            raise ValueError(f"it has more than {_MAX_SYSTEMS} coordinate systems")
        streams = content.get("streams", {})
        self._lidars = [name for name in self._systems if streams.get(name, {}).get("type") == "lidar"]
        self._lidars = self._lidars or [name for name in self._systems if "lidar" in name.lower()]

    def of_stream(self, stream: str) -> str | None:
        """The system of a stream's scans: that of its name, or else the only LiDAR's. None if there is no such."""
        if stream in self._systems:
            return stream
        if len(self._lidars) == 1:
            return self._lidars[0]
        return None

    def matrix(self, source: str | None, target: str | None, frame: JsonObject) -> Array:
        """`[4, 4]` from a cuboid's system to a scan's, in one frame. A cuboid that names none is in the scan's."""
        if source is None or source == target:
            return np.eye(4)
        if target is None and (not self._lidars or source in self._lidars):
            return np.eye(4)
        if target is None:
            problem = f"the boxes are in {source:.60}, and the scans could be those of {first_few(self._lidars):.200}"
            raise DataError(problem, path=self._path, fix="name each scan as the uri of its stream in frame_properties")

        links = self._links(frame)
        from_source = {source: np.eye(4)}
        waiting = [source]
        while waiting and target not in from_source:
            system = waiting.pop()
            for neighbour, neighbour_from_system in links[system].items():
                if neighbour not in from_source:
                    from_source[neighbour] = neighbour_from_system @ from_source[system]
                    waiting.append(neighbour)
        if target not in from_source:
            problem = f"no poses lead from the boxes' coordinate system {source:.60} to the scans', {target:.60}"
            raise DataError(problem, path=self._path, fix="add them, or export the boxes in the LiDAR's system")
        return from_source[target]

    def _links(self, frame: JsonObject) -> dict[str, dict[str, Array]]:
        """`links[a][b]` takes points from `a` to `b`. A frame's own transforms replace the fixed poses."""
        poses = [
            (name, system["parent"], system["pose_wrt_parent"])
            for name, system in self._systems.items()
            if system.get("pose_wrt_parent")
        ]
        for transform in frame.get("frame_properties", {}).get("transforms", {}).values():
            poses.append((transform["src"], transform["dst"], transform["transform_src_to_dst"]))

        links: dict[str, dict[str, Array]] = defaultdict(dict)
        for source, target, pose in poses:
            links[source][target] = _pose_matrix(pose)
            links[target][source] = np.linalg.inv(links[source][target])
        return links


def quaternion_matrix(quaternion: Sequence[float]) -> Array:
    """The rotation `[3, 3]` of x, y, z, w."""
    x, y, z, w = quaternion
    return rotation_matrices(np.array([[w, x, y, z]], float))[0]


def _pose_matrix(pose: JsonObject) -> Array:
    from scipy.spatial.transform import Rotation  # slow to import

    if "matrix4x4" in pose:
        return np.array(pose["matrix4x4"], float).reshape(4, 4)
    matrix = np.eye(4)
    matrix[:3, 3] = pose["translation"]
    if "quaternion" in pose:
        matrix[:3, :3] = quaternion_matrix(pose["quaternion"])
    else:
        matrix[:3, :3] = Rotation.from_euler(pose.get("sequence", "ZYX"), pose["euler_angles"]).as_matrix()
    return matrix
