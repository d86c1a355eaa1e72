"""Ground-truth sampling, from SECOND (Yan et al., 2018).

A scan has few objects, and fewer still of the rare classes. So labelled objects of other frames are added to it, with
their points, at the places where they stood there.
"""

import re
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.random import Generator
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from pcdet.config import settings as config
from pcdet.console import log
from pcdet.datasets.box_points import in_any_box
from pcdet.datasets.cache.object_database import MARGIN
from pcdet.datasets.scene import Scene
from pcdet.datasets.source import Source
from pcdet.datasets.transforms.steps import Step, StepContext, register_augmentation
from pcdet.errors import ConfigError
from pcdet.ops import boxes_iou_bev
from pcdet.structures.boxes import Boxes
from pcdet.structures.geometry import Array, first_in_each_cell

_TIME_SLACK = 1e-6  # seconds
_EVERY_CLASS = ""  # the key of a count that is given without a class


def _parse_counts(entries: object) -> object:
    """Turn `['Car:15']` into `{'Car': 15}`. With a space after the colon, YAML makes the entry a mapping."""
    if isinstance(entries, int):
        return {_EVERY_CLASS: entries}
    if not isinstance(entries, list | tuple):
        return entries
    counts = {}
    for entry in entries:
        if isinstance(entry, dict):
            counts.update(entry)
            continue
        match = re.fullmatch(r"(.+?)\s*:\s*(\d+)", str(entry))
        if match is None:
            raise ValueError(f"write {entry!r} as a class and a count, like 'Car:15'")
        name, count = match.groups()
        counts[name] = count
    return counts


CountPerClass = Annotated[dict[str, NonNegativeInt], BeforeValidator(_parse_counts)]


def _count_for(name: str, counts: dict[str, int]) -> int:
    return counts.get(name, counts.get(_EVERY_CLASS, 0))


class DatabaseFilterSettings(config.LowerCaseSettings):
    """Which objects of the database may be sampled."""

    filter_by_min_points: CountPerClass = {}  # noqa: RUF012  (pydantic copies defaults)
    """The fewest points that an object of each class must have, as in `['Car:5']`. One number serves every class."""
    filter_by_difficulty: tuple[int, ...] = ()
    """The difficulty levels to leave out. KITTI's are 0 to 2, and -1 for objects that are in none of these."""


@register_augmentation("gt_sampling")
class GTSampling(Step):
    """Adds objects from the database where they overlap no other box, and removes the points that they cover.

    The new points and boxes get the declared fill value in each of the scene's per-point and per-box fields. Nothing
    is drawn into its images.
    """

    moves_objects = True

    class Settings(config.Settings):
        """The keys of `gt_sampling`."""

        inert_keys = ("USE_SHARED_MEMORY", "DB_DATA_PATH", "BACKUP_DB_INFO")  # how OpenPCDet caches the points

        sample_groups: CountPerClass
        """How many objects of each class to draw, as in `['Car:15']`. One number serves every class."""
        limit_whole_scene: bool = False
        """Whether the objects that the scene already has count towards SAMPLE_GROUPS."""
        prepare: DatabaseFilterSettings = DatabaseFilterSettings()
        """Which objects of the database may be drawn."""
        use_road_plane: bool = False
        """Whether to stand each object on the scene's road plane. In a frame without one it keeps its height."""
        remove_extra_width: tuple[float, float, float] = (0, 0, 0)
        """The metres added to a new box's length, width and height when the scene's points in it are removed."""
        thin_to: tuple[PositiveFloat, PositiveFloat] | None = None
        """Makes new objects look distant: one point is kept in each cell of this azimuth and elevation, in radians."""
        most_hidden_share: float = Field(default=0, ge=0, lt=1)
        """Makes new objects look partly hidden: up to this share of each one's points is removed from one side."""
        filter_obj_points_by_timestamp: bool = False
        """Whether new objects keep only the points whose last feature, their age, is within `TIME_RANGE`."""
        time_range: tuple[float, float] | None = None
        """The two ends of that, in seconds. It serves a database that merges more scans than the frames do."""
        db_info_path: tuple[str, ...] = ()
        """OpenPCDet's database files, relative to DATA_PATH. Without any, pcdet prepares a database of its own."""
        num_point_features: PositiveInt | None = None
        """The values stored for each point. It is worked out if absent, and checked if present."""
        database_with_fakelidar: Literal[False] = False
        """A database in OpenPCDet's old box convention is not implemented."""
        img_aug_type: Literal[None] = None
        """Drawing the new objects into camera images is not implemented."""

    def __init__(self, settings: Settings, context: StepContext) -> None:
        super().__init__(settings, context)
        if settings.num_point_features not in (None, context.data.columns):
            raise ConfigError(
                f"gt_sampling has NUM_POINT_FEATURES {settings.num_point_features}, "
                f"but src_feature_list names {context.data.columns} features",
                fix="remove NUM_POINT_FEATURES, or correct the list",
            )

        if settings.filter_obj_points_by_timestamp and settings.time_range is None:
            raise ConfigError("FILTER_OBJ_POINTS_BY_TIMESTAMP needs a TIME_RANGE", fix="add one, such as [0.3, 0]")

    def attach(self, source: Source) -> None:
        """Open the object database, and find the objects of each class that pass the filters."""
        self._database = source.object_database(self.settings.db_info_path)
        self._as_labels = source.as_labels
        self._pools = self._find_pools()
        if self.settings.use_road_plane:
            lacking = len(source) - source.frames_with_ground
            if lacking:
                log.warning(
                    f"{lacking} of {len(source)} frames have no road plane; sampled objects keep their height there"
                )

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        rows = self._choose_objects(scene, rng)
        if len(rows) == 0:
            return scene
        boxes = self._as_labels(np.array(self._database.boxes[rows]))
        if self.settings.use_road_plane and scene.ground is not None:
            boxes[:, 2] = _road_height(scene.ground, boxes) + boxes[:, 5] / 2

        enlarged = boxes.copy()
        enlarged[:, 3:6] += self.settings.remove_extra_width
        covered = in_any_box(scene.points, enlarged, MARGIN)

        scene = scene.keep_points(~covered)
        scene = scene.add_points(self._within_time_range(self._object_points(rows, boxes[:, :3], rng)))
        return scene.add_boxes(Boxes(boxes, names=self._database.names[rows]))

    def _find_pools(self) -> dict[str, Array]:
        """For each class that is sampled, the rows of the database to draw from."""
        database = self._database
        filters = self.settings.prepare
        has_wanted_difficulty = ~np.isin(database.difficulties, filters.filter_by_difficulty)
        pools = {}
        for name in self.context.class_names:
            if _count_for(name, self.settings.sample_groups) == 0:
                continue
            is_of_class = database.names == name
            has_enough_points = database.counts >= _count_for(name, filters.filter_by_min_points)
            pool = np.flatnonzero(is_of_class & has_wanted_difficulty & has_enough_points)
            if len(pool):
                pools[name] = pool
            else:
                log.warning(
                    f"No {name} will be sampled: the database has {is_of_class.sum()}, and none passes the filters"
                )
        return pools

    def _choose_objects(self, scene: Scene, rng: Generator) -> Array:
        """The rows of the database to add: a draw for each class, less the objects that collide."""
        draws = []
        for name, pool in self._pools.items():
            wanted = _count_for(name, self.settings.sample_groups)
            if self.settings.limit_whole_scene:
                wanted = max(wanted - int(np.count_nonzero(scene.names == name)), 0)
            draws.append(rng.choice(pool, min(wanted, len(pool)), replace=False))
        if not draws:
            return np.zeros(0, np.int64)
        candidates = np.concatenate(draws)
        class_sizes = [len(draw) for draw in draws]
        return candidates[_without_collision(self._database.boxes[candidates, :7], class_sizes, scene.boxes[:, :7])]

    def _object_points(self, rows: Array, centres: Array, rng: Generator) -> Array:
        """The points of these rows of the database, placed at `centres: [len(rows), 3]`."""
        if not self.settings.thin_to and not self.settings.most_hidden_share:
            return self._database.points(rows, centres)
        objects = []
        for position in range(len(rows)):
            single = slice(position, position + 1)
            points = self._database.points(rows[single], centres[single])
            objects.append(self._thin_and_hide(points, rng))
        return np.concatenate(objects)

    def _within_time_range(self, points: Array) -> Array:
        if not self.settings.filter_obj_points_by_timestamp or self.settings.time_range is None:
            return points
        newest, oldest = sorted(self.settings.time_range)
        return points[(points[:, -1] > newest - _TIME_SLACK) & (points[:, -1] < oldest + _TIME_SLACK)]

    def _thin_and_hide(self, points: Array, rng: Generator) -> Array:
        """Make one object look distant and partly hidden, as the sensor at the origin would see it."""
        x, y, z = points[:, :3].T
        azimuth = np.arctan2(y, x)
        if self.settings.thin_to:
            azimuth_step, elevation_step = self.settings.thin_to
            elevation = np.arctan2(z, np.hypot(x, y))
            rows = first_in_each_cell(azimuth / azimuth_step, elevation / elevation_step)
        else:
            rows = np.arange(len(points))

        side = rng.choice([-1, 1])
        # Measured from one of the points, and through the sine, since an object may straddle the azimuth of pi.
        from_that_side = np.argsort(side * np.sin(azimuth[rows] - azimuth[:1]))
        hidden_count = int(len(rows) * rng.uniform(0, self.settings.most_hidden_share))
        return points[rows[from_that_side[hidden_count:]]]


def _road_height(ground: Array, boxes: Array) -> Array:
    """The z of the plane `ground: [4]` below each box's centre."""
    a, b, c, d = ground
    return -(a * boxes[:, 0] + b * boxes[:, 1] + d) / c


def _without_collision(candidates: Array, class_sizes: list[int], scene_boxes: Array) -> Array:
    """Which of `candidates: [K, 7]`, which come class by class, can be added.

    Any overlap from above rejects a candidate: with a box of the scene, with an accepted candidate of an earlier class,
    or with any candidate of its own class.
    """
    count = len(candidates)
    boxes = torch.from_numpy(np.concatenate([candidates, scene_boxes]))
    overlaps = boxes_iou_bev(boxes[:count], boxes).numpy() > 0
    np.fill_diagonal(overlaps, False)

    is_placed = np.arange(len(boxes)) >= count
    start = 0
    for size in class_sizes:
        of_class = slice(start, start + size)
        is_placed[of_class] = True
        is_placed[of_class] = ~overlaps[of_class, is_placed].any(axis=1)
        start += size
    return is_placed[:count]
