"""The pipeline under OpenPCDet's names, for its scripts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from pcdet.compat.template_source import ForeignSource, as_scene, source_class
from pcdet.config.paths import find_data_folder
from pcdet.config.yaml_format import plain
from pcdet.datasets.loading.collation import numbered, padded
from pcdet.datasets.pipeline import Pipeline
from pcdet.datasets.scene import Scene, finite_points
from pcdet.datasets.source import SOURCES, Source
from pcdet.errors import ConfigError
from pcdet.ops.backend import on_the_host

Sample = dict[str, Any]


class DatasetTemplate(Dataset[Sample]):
    """A subclass has `__len__`, and a `__getitem__` that returns `self.prepare_data(...)`. It needs no data on disk."""

    def __init__(
        self,
        dataset_cfg: Mapping[str, Any] | None = None,
        class_names: Sequence[str] | None = None,
        training: bool = True,
        root_path: Path | str | None = None,
        logger: Any = None,
    ) -> None:
        self.dataset_cfg, self.class_names, self.training, self.logger = dataset_cfg, class_names, training, logger
        self.root_path = Path((dataset_cfg or {}).get("DATA_PATH", ".")) if root_path is None else root_path
        if dataset_cfg is None or class_names is None:
            return
        kind = source_class(name) if (name := dataset_cfg.get("DATASET")) in SOURCES else ForeignSource
        self._pipeline = Pipeline(plain(dataset_cfg), class_names, training, kind)
        self.layout, grid = self._pipeline.layout, self._pipeline.layout.grid
        self.point_cloud_range, self.voxel_size = np.array(grid.point_range, np.float32), list(grid.voxel_size)
        self.grid_size, self.depth_downsample_factor = np.array(grid.cells), None
        self.point_feature_encoder = SimpleNamespace(num_point_features=self.layout.channels)
        self._attached = not self._pipeline.needs_source

    @property
    def mode(self) -> str:
        return "train" if self.training else "test"

    @cached_property
    def _source(self) -> Source:
        root, pipeline = find_data_folder(self.root_path, None), self._pipeline
        return pipeline.source_class(pipeline.settings, root, self.training, self.layout.class_names)

    def prepare_data(self, data_dict: Sample) -> Sample:
        """From `points`, and optionally `gt_boxes` and `gt_names`. Other keys pass through."""
        scene = as_scene(data_dict)
        return self._prepared(scene.replace(points=finite_points(scene.points)), data_dict)

    def _prepared(self, scene: Scene, given: Sample) -> Sample:
        rng = np.random.default_rng(np.random.randint(1 << 31))  # noqa: NPY002  (scripts seed this one)
        with on_the_host():
            if not self._attached:
                self._pipeline.attach(self._source)
                self._attached = True
            scene = self._pipeline(scene, rng)
        sample = {key: value for key, value in given.items() if key != "gt_names"}
        sample |= {"points": scene.points, "use_lead_xyz": True}
        if "gt_boxes" in given:
            sample["gt_boxes"] = scene.boxes_with_classes(self.layout.class_names)
        if scene.image_from_lidar is not None:
            sample["image_from_lidar"] = scene.image_from_lidar
        if scene.voxels is not None:
            sample |= zip(
                ("voxels", "voxel_coords", "voxel_num_points"), (own.numpy() for own in scene.voxels), strict=True
            )
        return sample

    @staticmethod
    def collate_batch(batch_list: Sequence[Sample], _unused: bool = False) -> Sample:
        """Arrays, for `load_data_to_gpu`."""
        joiners = {"points": numbered, "voxel_coords": numbered, "gt_boxes": padded}
        joiners |= dict.fromkeys(("voxels", "voxel_num_points"), np.concatenate)  # type: ignore[arg-type]
        batch = {key: joiners.get(key, _stacked)([sample[key] for sample in batch_list]) for key in batch_list[0]}
        return batch | {"batch_size": len(batch_list)}

    @staticmethod
    def generate_prediction_dicts(
        batch_dict: Sample, pred_dicts: Sequence[Sample], class_names: Sequence[str], output_path: Any = None
    ) -> list[Sample]:
        records = []
        for frame_id, found in zip(batch_dict["frame_id"], pred_dicts, strict=True):
            boxes, scores, labels = (
                found[f"pred_{key}"].detach().cpu().numpy() for key in ("boxes", "scores", "labels")
            )
            own = {"name": np.array(class_names)[labels - 1], "score": scores, "boxes_lidar": boxes}
            records.append(own | {"pred_labels": labels, "frame_id": frame_id})
        return records


def _stacked(values: Sequence[Any]) -> Any:
    try:
        return np.stack(values)
    except ValueError:
        return list(values)


class SourceDataset(DatasetTemplate):
    """The frames of one of pcdet's data sets."""

    @cached_property
    def _indices(self) -> Any:
        return self._source.training_indices(np.random.default_rng(0)) if self.training else range(len(self._source))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Sample:
        source, index = self._source, int(self._indices[index])
        scene = source.load(index)
        return self._prepared(
            scene, {"frame_id": scene.frame_id} | ({"gt_boxes": scene.boxes} if source.labelled else {})
        )


def build_dataloader(
    dataset_cfg: Mapping[str, Any],
    class_names: Sequence[str],
    batch_size: int,
    dist: bool,
    root_path: Path | None = None,
    workers: int = 4,
    seed: int | None = None,
    logger: Any = None,
    training: bool = True,
    merge_all_iters_to_one_epoch: bool = False,
    total_epochs: int = 0,
) -> tuple[Any, DataLoader[Sample], DistributedSampler[Sample] | None]:
    """The data set, its loader, and with `dist` its sampler."""
    if merge_all_iters_to_one_epoch:
        raise ConfigError(
            "merge_all_iters_to_one_epoch is not implemented here", fix="pass False, and loop over epochs"
        )
    kind = SOURCES.lookup(dataset_cfg.get("DATASET"), "DATA_CONFIG.DATASET")
    keywords = {"class_names": class_names, "training": training, "root_path": root_path, "logger": logger}
    dataset = (SourceDataset if issubclass(kind, Source) else kind)(dataset_cfg=dataset_cfg, **keywords)
    sampler = DistributedSampler[Sample](dataset, shuffle=training, seed=seed or 0) if dist else None
    loader = DataLoader(
        dataset,
        batch_size,
        shuffle=training and not dist,
        sampler=sampler,
        num_workers=workers,
        collate_fn=dataset.collate_batch,
        generator=None if seed is None else torch.Generator().manual_seed(seed),
    )
    len(dataset)  # prepares the data once, before any worker starts
    return dataset, loader, sampler
