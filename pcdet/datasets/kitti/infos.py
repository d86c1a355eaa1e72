"""The infos: everything about a split's frames except their scans, packed into a few arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.cache.store import read_arrays, write_arrays
from pcdet.datasets.kitti.camera import KittiCamera
from pcdet.io.kitti_labels import DONT_CARE, NO_OBJECTS, KittiObjects
from pcdet.structures.geometry import Array

NO_PLANE = np.full(4, np.nan)


class Frame(NamedTuple):
    """One frame of the infos.

    Attributes:
        frame_id: The name of its files, such as `000008`.
        subset: Its folder, `training` or `testing`.
        camera: Its calibration.
        objects: Its label file, with the DontCare regions. None in the test split.
        boxes: float32 `[M, 7]` in the LiDAR frame: the objects other than DontCare.
        plane: `[4]` the road in the camera frame, or NaN.
    """

    frame_id: str
    subset: str
    camera: KittiCamera
    objects: KittiObjects | None
    boxes: Array
    plane: Array

    @property
    def boxed_objects(self) -> KittiObjects:
        """The objects that `boxes` stand for."""
        if self.objects is None:
            return NO_OBJECTS
        return self.objects[self.objects.names != DONT_CARE]


@dataclass(frozen=True)
class Infos:
    """A sequence of F `Frame`s. As a list of objects, it would cost every loader worker far more memory and time.

    Each field is stored as a file of its name.

    Attributes:
        frame_ids: `[F]` strings.
        subsets: `[F]` strings.
        camera_from_lidar: `[F, 4, 4]`.
        image_from_camera: `[F, 3, 4]`.
        image_sizes: `[F, 2]` width and height in pixels.
        planes: `[F, 4]`.
        labelled: bool `[F]`.
        object_starts: `[F + 1]` each frame's first row in `object_names` and `object_values`.
        object_names: The names of all frames' `KittiObjects`.
        object_values: Their numbers.
        box_starts: `[F + 1]` each frame's first row in `boxes`.
        boxes: float32 `[N, 7]`.
    """

    frame_ids: Array
    subsets: Array
    camera_from_lidar: Array
    image_from_camera: Array
    image_sizes: Array
    planes: Array
    labelled: Array
    object_starts: Array
    object_names: Array
    object_values: Array
    box_starts: Array
    boxes: Array

    @classmethod
    def pack(cls, frames: Sequence[Frame]) -> "Infos":
        """Pack one or more frames."""
        frame_objects = [frame.objects or NO_OBJECTS for frame in frames]
        all_objects = KittiObjects.concatenate(frame_objects)
        object_counts = [len(objects) for objects in frame_objects]
        box_counts = [len(frame.boxes) for frame in frames]
        return cls(
            frame_ids=np.array([frame.frame_id for frame in frames], str),
            subsets=np.array([frame.subset for frame in frames], str),
            camera_from_lidar=np.array([frame.camera.camera_from_lidar for frame in frames]),
            image_from_camera=np.array([frame.camera.image_from_camera for frame in frames]),
            image_sizes=np.array([frame.camera.image_size for frame in frames]),
            planes=np.array([frame.plane for frame in frames]),
            labelled=np.array([frame.objects is not None for frame in frames]),
            object_starts=np.cumsum([0, *object_counts]),
            object_names=all_objects.names,
            object_values=all_objects.values,
            box_starts=np.cumsum([0, *box_counts]),
            boxes=np.concatenate([frame.boxes for frame in frames]),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Infos"]) -> "Infos":
        """Join one or more splits. A single one is not copied, so its arrays stay memory-mapped."""
        if len(parts) == 1:
            return parts[0]
        return cls.pack([frame for part in parts for frame in part])

    @classmethod
    def read(cls, folder: Path) -> "Infos":
        """Open what `write` stored."""
        return cls(**read_arrays(folder, cls))

    def write(self, folder: Path) -> None:
        """Store the arrays in a folder."""
        write_arrays(folder, **vars(self))

    def camera(self, index: int) -> KittiCamera:
        """Return one frame's calibration."""
        return KittiCamera(self.camera_from_lidar[index], self.image_from_camera[index], self.image_sizes[index])

    def __len__(self) -> int:
        return len(self.frame_ids)

    def __iter__(self) -> Iterator[Frame]:
        for index in range(len(self)):
            yield self[index]

    def __getitem__(self, index: int) -> Frame:
        objects = None
        if self.labelled[index]:
            object_rows = slice(self.object_starts[index], self.object_starts[index + 1])
            objects = KittiObjects(self.object_names[object_rows], self.object_values[object_rows])
        box_rows = slice(self.box_starts[index], self.box_starts[index + 1])
        return Frame(
            frame_id=str(self.frame_ids[index]),
            subset=str(self.subsets[index]),
            camera=self.camera(index),
            objects=objects,
            boxes=np.array(self.boxes[box_rows]),  # a copy, since the stored array may be read-only
            plane=self.planes[index],
        )
