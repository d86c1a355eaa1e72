"""`Source`, which is all that the rest of pcdet knows of a data set, and the registry of data sets."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator

from pcdet.config.registry import Registry
from pcdet.console import track
from pcdet.datasets.cache.object_database import ObjectDatabase, collect_objects, read_database
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.datasets.cache.store import digest, files_under, prepared
from pcdet.datasets.scene import Scene
from pcdet.datasets.settings import DataSettings, SplitSettings
from pcdet.datasets.source_checks import check_labels, check_scene
from pcdet.errors import ConfigError, DataError
from pcdet.structures import Camera, declare_field
from pcdet.structures.geometry import Array

SIMULATED_MARK = "SIMULATED.txt"  # the simulator leaves this file in the folders that it writes

_FRAME_FIELDS: dict[str, dict[str, Any]] = {
    "world_from_lidar": {"per": "frame", "from_lidar": True},
    "timestamp": {"per": "frame"},
    "track_ids": {"per": "box", "fill": ""},
}

Result = TypeVar("Result")
SourceClass = TypeVar("SourceClass", bound="type[Source]")


class PointCounts(NamedTuple):
    """The size of a scan before it is cut to a field of view.

    Attributes:
        stored: The number of points that were read.
        finite: The number of those that have no NaN and no infinity. The others are dropped.
    """

    stored: int
    finite: int


class Source(ABC):
    """The frames of one split of a data set.

    A subclass sets `frame_ids` in its constructor, and implements `points` and `labels`. Training with ground-truth
    sampling, evaluation, checks and pictures then work on it, since all other methods have defaults. Frames may be
    stored in any way: a file for each, one file for all, or a database.

    A source is pickled for every loader worker, so it should hold no open file, and keep its index in a few arrays.

    ```python
    @register_dataset("MyDataset")
    class MySource(Source):
        def __init__(self, settings, root, training, class_names):
            super().__init__(settings, root, training, class_names)
            self.frame_ids = (root / f"{self.split}.txt").read_text().split()

        def points(self, index, rng=None):
            with np.load(self.root / "frames.npz") as archive:
                return archive[f"{self.frame_ids[index]}/points"]

        def labels(self, index):
            with np.load(self.root / "frames.npz") as archive:
                return archive[f"{self.frame_ids[index]}/boxes"], archive[f"{self.frame_ids[index]}/names"]
    ```

    Args:
        settings: The checked DATA_CONFIG, as an instance of `Settings`.
        root: The folder that DATA_PATH names.
        training: Whether these are the training frames. Otherwise they are those for validation and testing.
        class_names: The config's CLASS_NAMES.

    Attributes:
        Settings: The class that declares this data set's keys of DATA_CONFIG.
        benchmark: The name under which its metric is registered. `lidar` suits any data. A subclass inherits it.
        curated: Whether this is a published data set, whose usual configs leave out far labels and some classes on
            purpose. `pcdet check` is stricter about those with other data.
        has_index: Whether `labels` is cheap. Set it to false if it costs as much as `points`.
        thread_safe: Whether several threads may read frames at once, which speeds up preparing and checking.
        stores_lifted_points: Whether its cameras come with `lifted` points, where no DETECTIONS_2D are named.
        frame_ids: A name for each frame. Results and incidents are stored under these.
        labelled: Whether the split has labels. If not, `labels` gives empty arrays, and no metric is computed.
        doubts: What the data leaves open, each with the setting that would settle it. `pcdet check` reports these.
        split: The split's name, from DATA_SPLIT.
        default_split: What `split` is unless DATA_SPLIT changes it: `train` or `val`.
        info_files: The split's entries in INFO_PATH, for a data set that can read OpenPCDet's info files.
    """

    Settings: ClassVar[type[DataSettings]] = DataSettings
    benchmark: ClassVar[str] = "lidar"
    curated: ClassVar[bool] = False
    has_index: ClassVar[bool] = True
    thread_safe: ClassVar[bool] = False
    stores_lifted_points: ClassVar[bool] = False

    frame_ids: list[str]
    labelled: bool = True
    doubts: Sequence[DataError] = ()

    def __init__(self, settings: DataSettings, root: Path, training: bool, class_names: Sequence[str]) -> None:
        self.settings = settings
        self.root = root
        self.training = training
        self.class_names = tuple(class_names)
        for name in settings.frame_fields:  # only when asked for, since a plugin may use such a name in its own way
            declare_field(name, **_FRAME_FIELDS[name])
        if training:
            self.default_split = SplitSettings().train
            self.split = settings.data_split.train
            self.info_files = settings.info_path.train
        else:
            self.default_split = SplitSettings().test
            self.split = settings.data_split.test
            self.info_files = settings.info_path.test

    def __len__(self) -> int:
        return len(self.frame_ids)

    # What a data set must implement.

    @abstractmethod
    def points(self, index: int, rng: Generator | None = None) -> Array:
        """Read a frame's points.

        Args:
            index: The frame's position in `frame_ids`.
            rng: The only source of randomness, for a data set that draws something, such as the order of its sweeps.
                Without it, the result must be the same each time.

        Returns:
            float32 `[N, C]` in the LiDAR frame, in metres, with the columns of `src_feature_list`. Points that are not
            finite may stay, since `load` drops them.

        Raises:
            DataError: If the frame is unreadable. Training then sets it aside, where any other error ends the run.
        """

    @abstractmethod
    def labels(self, index: int) -> tuple[Array, Array]:
        """Read a frame's labels, including those that are not of `class_names`.

        Args:
            index: The frame's position in `frame_ids`.

        Returns:
            float32 boxes `[M, 7]` in the LiDAR frame, and their names `[M]`. A box is its centre x, y, z, its size dx,
            dy, dz in metres, and its heading in radians. `[M, 9]` adds velocities along x and y, in metres per second.
        """

    # What the rest of pcdet calls.

    def load(
        self, index: int, rng: Generator | None = None, on_read: Callable[[PointCounts], None] | None = None
    ) -> Scene:
        """Load a frame as the pipeline takes it: the finite points that are in view, and all labels.

        Args:
            index: The frame's position in `frame_ids`.
            rng: Passed on to `points`.
            on_read: Called once with the numbers of stored and of finite points, for a caller that reports them.

        Returns:
            The frame, before any augmentation.

        Raises:
            DataError: If the frame is unreadable.
            ConfigError: If the data set's class gives arrays of a wrong type or shape.
        """
        stored = self._read(index, rng)
        scene = stored.keep_finite_points()
        if on_read is not None:
            on_read(PointCounts(stored=len(stored.points), finite=len(scene.points)))
        return self.crop_to_view(index, scene)

    def load_labels(self, index: int) -> tuple[Array, Array]:
        """Return what `labels` gives for the frame at `index`, after a check of its types and shapes.

        Raises:
            ConfigError: If they are wrong.
        """
        boxes, names = self.labels(index)
        check_labels(boxes, names, type(self).__name__, self.frame_ids[index])
        return boxes, names

    def map_frames(self, function: Callable[[int], Result], indices: Sequence[int], title: str) -> Iterator[Result]:
        """Call a function for some frames, with a progress bar, and on several threads if the source allows that.

        Args:
            function: Takes a frame's index.
            indices: The frames.
            title: The label of the progress bar.

        Returns:
            The results, in the order of `indices`.
        """
        if self.thread_safe:
            return in_parallel(function, indices, title)
        return track(map(function, indices), title, len(indices))

    # What a data set may override.

    def make_scene(self, index: int, points: Array) -> Scene:
        """Put a frame together. Override this to add a road plane, or fields for each point or box.

        Args:
            index: The frame's position in `frame_ids`.
            points: All that `points` gave, so that other values for each point line up with them.

        Returns:
            The frame as it is stored.
        """
        boxes, names = self.load_labels(index)
        fields: dict[str, Any] = {name: self._frame_field(name, index) for name in self.settings.frame_fields}
        cameras = self._chosen_cameras(index)
        return Scene(self.frame_ids[index], points, boxes, names, fields=fields, cameras=cameras)

    def cameras(self, index: int) -> Sequence[Camera]:
        """List a frame's cameras. For CAMERA_CONFIG to load them, derive `Settings` from `CameraDataSettings`.

        Args:
            index: The frame's position in `frame_ids`.

        Returns:
            Each with its image's file, which is read only if a model uses it, and a matrix for the frame of `points`.
        """
        return ()

    def crop_to_view(self, index: int, scene: Scene) -> Scene:
        """Drop the points outside the region that was labelled, such as a camera's view. By default all stay.

        Args:
            index: The frame's position in `frame_ids`.
            scene: The frame, with finite points.

        Returns:
            The frame with the points that remain.
        """
        return scene

    def location(self, index: int) -> str:
        """Say where a frame is stored, for messages. Frames that have the same location count as the same frame."""
        return f"frame {self.frame_ids[index]} of {self.split} in {self.root}"

    def origin(self, index: int) -> Array:
        """Return what was subtracted from a frame's stored coordinates, as float64 `[3]`. Saved results get it back."""
        return np.zeros(3)

    def in_stored_coordinates(self, index: int, boxes: Array) -> Array:
        """Bring detections from the model's frame to that of a frame's files, for saved results.

        Args:
            index: The frame's position in `frame_ids`.
            boxes: `[N, 7 or 9]`. They are not changed.

        Returns:
            The boxes with the frame's `origin` added, in float64 unless that is 0.
        """
        origin = self.origin(index)
        if not origin.any():
            return boxes
        return np.column_stack([boxes[:, :3] + origin, boxes[:, 3:]])

    def track_ids(self, index: int) -> Array | None:
        """Tell which labels are the same object in several frames.

        Args:
            index: The frame's position in `frame_ids`.

        Returns:
            A string for each box of `labels`, which is empty if the box has no id. None if no box of the split has one.
        """
        return None

    def pose(self, index: int) -> Array | None:
        """Return float64 `[4, 4]` from the frame at `index` to its recording's world, or None if that is unknown."""
        return None

    def timestamp(self, index: int) -> int | None:
        """Return when the frame at `index` was taken, in nanoseconds, or None if that is unknown."""
        return None

    def recording(self, index: int) -> str:
        """Name the recording that the frame at `index` is part of. Poses and track ids hold within one."""
        return ""

    def training_indices(self, rng: Generator) -> Array:
        """Choose the frames of an epoch, before they are shuffled. By default each comes once.

        Args:
            rng: The only source of randomness.

        Returns:
            Integer indices `[K]`, of which some may repeat.
        """
        return np.arange(len(self))

    def check_scan(self, index: int) -> None:
        """Raise what loading a frame would, for `pcdet prepare`. Override this if there is a cheaper way to tell."""
        self.load(index)

    def data_files(self) -> Iterable[Path]:
        """List the files that the frames are read from. The object database is made again when one of them changes.

        By default these are all files under `root`. Override this if that folder holds much else, or if frames are
        read from elsewhere.
        """
        return files_under(self.root)

    def object_database(self, files: Sequence[str]) -> ObjectDatabase:
        """Give the objects for ground-truth sampling.

        By default they are cut out of this split's frames, and kept in the user's cache folder until the data, the
        settings or the file that defines the class change.

        Args:
            files: The databases of OpenPCDet that DB_INFO_PATH names, if any.

        Returns:
            Every labelled object with its points.

        Raises:
            ConfigError: If `files` are named, and the data set does not read them.
        """
        if files:
            problem = f"gt_sampling has a DB_INFO_PATH, but {self.settings.dataset} collects its objects by itself"
            raise ConfigError(problem, fix="remove DB_INFO_PATH")
        irrelevant_keys = {"data_path", "data_augmentor", "data_processor", "train_on_negatives", "frame_fields"}
        irrelevant_keys.add("camera_config")
        recipe = [self.frame_ids, self.class_names, self.settings.model_dump(mode="json", exclude=irrelevant_keys)]
        if self.has_index:
            recipe.append([self._labels_digest(index) for index in range(len(self))])
        inputs = [*self.data_files(), *self._code_files()]
        folder = prepared(self.root, f"objects_{self.split}", recipe, inputs, self.write_objects, in_place=False)
        return read_database(folder, self.settings.columns)

    def write_objects(self, folder: Path) -> None:
        """Fill a folder with the object database of this split's frames, for `read_database` to open."""

        def read(index: int) -> tuple[Scene, None]:
            return self._read(index), None

        collect_objects(folder, len(self), read, self.map_frames)

    def as_labels(self, boxes: Array) -> Array:
        """Bring boxes `[M, 7 or 9]` of the object database into the form that `labels` gives, if the two differ."""
        return boxes

    @property
    def frames_with_ground(self) -> int:
        """The number of frames whose scene has a road plane."""
        return 0

    @property
    def simulated(self) -> bool:
        """Whether `pcdet simulate` wrote the data, which reports then say."""
        return (self.root / SIMULATED_MARK).is_file()

    def _reads_frames_unlike(self, base: "type[Source]") -> bool:
        """Whether this subclass changes how `base` reads a frame, so that the database of `base` would not fit it."""
        return type(self).points is not base.points or type(self).labels is not base.labels

    def _chosen_cameras(self, index: int) -> tuple[Camera, ...]:
        cameras = tuple(self.cameras(index))
        settings = self.settings.camera_settings
        if settings is None or settings.cameras is None:
            return cameras
        by_name = {camera.name: camera for camera in cameras}
        return tuple(by_name.get(name, Camera(np.zeros((3, 4)), None, name)) for name in settings.cameras)

    def _frame_field(self, name: str, index: int) -> object:
        methods = {"world_from_lidar": self.pose, "timestamp": self.timestamp, "track_ids": self.track_ids}
        value = methods[name](index)
        if value is None:
            problem = f"FRAME_FIELDS has {name}, which {self.settings.dataset} lacks for frame {self.frame_ids[index]}"
            raise ConfigError(problem, fix="remove it; for data of your own, DATA_CONFIG.POSES gives poses and times")
        return value

    def _read(self, index: int, rng: Generator | None = None) -> Scene:
        scene = self.make_scene(index, self.points(index, rng))
        self._check_arrays(scene)
        return scene

    def _check_arrays(self, scene: Scene) -> None:
        check_scene(scene, type(self).__name__, self.settings.columns)

    def _labels_digest(self, index: int) -> str:
        boxes, names = self.load_labels(index)
        return digest(boxes, np.asarray(names, str))

    def _code_files(self) -> list[Path]:
        """The files that define this class and its bases, since a corrected reader gives other objects."""
        modules = [inspect.getmodule(base) for base in type(self).__mro__ if issubclass(base, Source)]
        files = [getattr(module, "__file__", None) for module in modules]
        return [Path(file) for file in files if file is not None]


SOURCES: Registry[Source] = Registry("data set")


def register_dataset(name: str | None = None) -> Callable[[SourceClass], SourceClass]:
    """Make a subclass of `Source` available to configs.

    Args:
        name: What DATA_CONFIG.DATASET calls it. By default, the class's name.

    Returns:
        A class decorator, which raises a `ConfigError` if the name is taken.
    """
    return SOURCES.register(name)
