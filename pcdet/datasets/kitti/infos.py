"""The infos: everything about a split's frames except their scans, packed into a few arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.cache.store import read_arrays, write_arrays
from pcdet.datasets.kitti.camera import Camera
from pcdet.io.kitti_labels import DONT_CARE, NO_OBJECTS, KittiObjects
from pcdet.structures.geometry import Array

NO_PLANE = np.full(4, np.nan)


class Frame(NamedTuple):
    frame_id: str
    subset: str  # its folder: training or testing
    camera: Camera
    objects: KittiObjects | None  # None in the test split
    boxes: Array  # [M, 7] float32 in the LiDAR frame: the objects other than DontCare
    plane: Array  # [4] in the camera frame, or NaN

    @property
    def boxed_objects(self) -> KittiObjects:
        """The objects that `boxes` stand for."""
        return NO_OBJECTS if self.objects is None else self.objects[self.objects.names != DONT_CARE]


@dataclass(frozen=True)
class Infos:
    """F frames. A list of objects would cost every loader worker far more memory and time to start."""

    frame_ids: Array  # [F] str
    subsets: Array  # [F] str
    camera_from_lidar: Array  # [F, 4, 4]
    image_from_camera: Array  # [F, 3, 4]
    image_sizes: Array  # [F, 2]
    planes: Array  # [F, 4]
    labelled: Array  # [F] bool
    object_starts: Array  # [F + 1]: rows of the next two
    object_names: Array
    object_values: Array
    box_starts: Array  # [F + 1]
    boxes: Array

    @classmethod
    def pack(cls, frames: Sequence[Frame]) -> "Infos":
        labels = [frame.objects or NO_OBJECTS for frame in frames]
        objects = KittiObjects.concatenate(labels)
        return cls(
            frame_ids=np.array([frame.frame_id for frame in frames], str),
            subsets=np.array([frame.subset for frame in frames], str),
            camera_from_lidar=np.array([frame.camera.camera_from_lidar for frame in frames]),
            image_from_camera=np.array([frame.camera.image_from_camera for frame in frames]),
            image_sizes=np.array([frame.camera.image_size for frame in frames]),
            planes=np.array([frame.plane for frame in frames]),
            labelled=np.array([frame.objects is not None for frame in frames]),
            object_starts=np.cumsum([0, *map(len, labels)]),
            object_names=objects.names,
            object_values=objects.values,
            box_starts=np.cumsum([0, *(len(frame.boxes) for frame in frames)]),
            boxes=np.concatenate([frame.boxes for frame in frames]),
        )

    @classmethod
    def read(cls, folder: Path) -> "Infos":
        return cls(**read_arrays(folder, cls))

    def write(self, folder: Path) -> None:
        write_arrays(folder, **vars(self))

    def __len__(self) -> int:
        return len(self.frame_ids)

    def __iter__(self) -> Iterator[Frame]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Frame:
        rows = slice(*self.object_starts[index : index + 2])
        return Frame(
            str(self.frame_ids[index]),
            str(self.subsets[index]),
            Camera(self.camera_from_lidar[index], self.image_from_camera[index], self.image_sizes[index]),
            KittiObjects(self.object_names[rows], self.object_values[rows]) if self.labelled[index] else None,
            np.array(self.boxes[slice(*self.box_starts[index : index + 2])]),
            self.planes[index],
        )
