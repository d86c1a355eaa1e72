"""Ground-truth pasting: objects from other frames are put where they stood there."""

import itertools
import re
from typing import Annotated, Any, Literal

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
from pcdet.structures.geometry import Array, first_in_each_cell


def _counts(entries: Any) -> Any:
    """['Car:15'] -> {'Car': 15}. With a space after the colon, YAML makes the entry a mapping."""
    if isinstance(entries, int):
        return {_EVERY_CLASS: entries}
    if not isinstance(entries, list | tuple):
        return entries
    counts = {}
    for entry in entries:
        if isinstance(entry, dict):
            counts.update(entry)
        elif match := re.fullmatch(r"(.+?)\s*:\s*(\d+)", str(entry)):
            counts[match[1]] = match[2]
        else:
            raise ValueError(f"write {entry!r} as a class and a count, like 'Car:15'")
    return counts


CountPerClass = Annotated[dict[str, NonNegativeInt], BeforeValidator(_counts)]
_EVERY_CLASS = ""


def _count(counts: dict[str, int], name: str) -> int:
    return counts.get(name, counts.get(_EVERY_CLASS, 0))


class Filters(config.LowerCaseSettings):
    filter_by_min_points: CountPerClass = {}  # noqa: RUF012  (pydantic copies defaults)
    filter_by_difficulty: tuple[int, ...] = ()  # the levels to leave out


@register_augmentation("gt_sampling")
class GTSampling(Step):
    class Settings(config.Settings):
        inert_keys = ("USE_SHARED_MEMORY", "DB_DATA_PATH", "BACKUP_DB_INFO")  # how OpenPCDet caches the points

        sample_groups: CountPerClass
        limit_whole_scene: bool = False  # count the objects already present
        prepare: Filters = Filters()
        use_road_plane: bool = False
        remove_extra_width: tuple[float, float, float] = (0, 0, 0)
        # Pasted objects can be made to look distant and partly hidden.
        thin_to: tuple[PositiveFloat, PositiveFloat] | None = None  # radians of azimuth and elevation for one point
        most_hidden_share: float = Field(default=0, ge=0, lt=1)  # of the points, from one side
        db_info_path: tuple[str, ...] = ()
        num_point_features: PositiveInt | None = None  # worked out if absent, and checked if present
        database_with_fakelidar: Literal[False] = False
        img_aug_type: Literal[None] = None

    def __init__(self, settings: Settings, context: StepContext) -> None:
        super().__init__(settings, context)
        if settings.num_point_features not in (None, context.data.columns):
            raise ConfigError(
                f"gt_sampling has NUM_POINT_FEATURES {settings.num_point_features}, "
                f"but src_feature_list names {context.data.columns} features",
                fix="remove NUM_POINT_FEATURES, or correct the list",
            )

    def attach(self, source: Source) -> None:
        self._database = database = source.object_database(self.settings.db_info_path)
        self._as_labels = source.as_labels
        filters, self._pools = self.settings.prepare, {}
        usable = ~np.isin(database.difficulties, filters.filter_by_difficulty)
        for name in (name for name in self.context.class_names if _count(self.settings.sample_groups, name)):
            own = database.names == name
            pool = np.flatnonzero(own & usable & (database.counts >= _count(filters.filter_by_min_points, name)))
            if len(pool):
                self._pools[name] = pool
            else:
                log.warning(f"No {name} will be pasted: the database has {own.sum()}, and none passes the filters")
        if self.settings.use_road_plane and (lacking := len(source) - source.frames_with_ground):
            log.warning(f"{lacking} of {len(source)} frames have no road plane; pasted objects keep their height there")

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        chosen = self._choose(scene, rng)
        if len(chosen) == 0:
            return scene
        boxes = self._as_labels(np.array(self._database.boxes[chosen]))
        if self.settings.use_road_plane and scene.ground is not None:
            a, b, c, d = scene.ground
            boxes[:, 2] = -(a * boxes[:, 0] + b * boxes[:, 1] + d) / c + boxes[:, 5] / 2
        cleared = boxes.copy()
        cleared[:, 3:6] += self.settings.remove_extra_width
        covered = in_any_box(scene.points, cleared, MARGIN)
        if self.settings.thin_to or self.settings.most_hidden_share:
            objects = (self._database.points(chosen[i : i + 1], boxes[i : i + 1, :3]) for i in range(len(chosen)))
            pasted = np.concatenate([self._degraded(points, rng) for points in objects])
        else:
            pasted = self._database.points(chosen, centres=boxes[:, :3])
        return scene.replace(
            points=np.concatenate([pasted, scene.keep_points(~covered).points]),
            boxes=np.concatenate([scene.boxes, boxes]),
            names=np.concatenate([scene.names, self._database.names[chosen]]),
        )

    def _degraded(self, points: Array, rng: Generator) -> Array:
        azimuth = np.arctan2(points[:, 1], points[:, 0])
        elevation = np.arctan2(points[:, 2], np.hypot(*points[:, :2].T))
        cell = self.settings.thin_to
        rows = first_in_each_cell(azimuth / cell[0], elevation / cell[1]) if cell else np.arange(len(points))
        across = np.argsort(rng.choice([-1, 1]) * np.sin(azimuth[rows] - azimuth[:1]))
        return points[rows[across[int(len(rows) * rng.uniform(0, self.settings.most_hidden_share)) :]]]

    def _choose(self, scene: Scene, rng: Generator) -> Array:
        """Rows of the database. Any overlap from above rejects a candidate, also one with another candidate."""
        draws = [np.zeros(0, np.int64)]
        for name, pool in self._pools.items():
            present = np.count_nonzero(scene.names == name) if self.settings.limit_whole_scene else 0
            count = min(max(_count(self.settings.sample_groups, name) - present, 0), len(pool))
            draws.append(rng.choice(pool, count, replace=False))
        drawn = np.concatenate(draws)
        boxes = torch.from_numpy(np.concatenate([self._database.boxes[drawn, :7], scene.boxes[:, :7]]))
        overlaps = boxes_iou_bev(boxes[: len(drawn)], boxes).numpy() > 0
        np.fill_diagonal(overlaps, False)
        standing = np.arange(len(boxes)) >= len(drawn)
        for start, end in itertools.pairwise(itertools.accumulate(map(len, draws))):  # class by class
            standing[start:end] = True
            standing[start:end] = ~overlaps[start:end, standing].any(1)
        return drawn[standing[: len(drawn)]]
