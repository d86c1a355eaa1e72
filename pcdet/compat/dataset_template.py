"""pcdet's pipeline and data sets under OpenPCDet's names, for scripts that were written for it."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from pcdet.compat.template_source import TemplateSource, as_scene, source_class
from pcdet.config.paths import find_data_folder
from pcdet.config.yaml_format import plain
from pcdet.datasets.loading.collation import camera_arrays, padded, with_frame_column
from pcdet.datasets.pipeline import Pipeline
from pcdet.datasets.scene import Scene, finite_points, has_images
from pcdet.datasets.source import SOURCES, Source
from pcdet.errors import ConfigError
from pcdet.ops.backend import on_the_host
from pcdet.structures.geometry import Array

Sample = dict[str, Any]


class DatasetTemplate(Dataset[Sample]):
    """The base class of a data set in OpenPCDet's style. It needs no data on disk.

    A subclass has `__len__`, and a `__getitem__` that returns `self.prepare_data(...)`. For new code, `Source` is
    simpler, and also gives ground-truth sampling.

    Args:
        dataset_cfg: The config's DATA_CONFIG. Without it, or without `class_names`, no pipeline is built.
        class_names: The config's CLASS_NAMES.
        training: Whether to augment.
        root_path: The data's folder. By default, DATA_PATH.
        logger: Kept for the subclass, as `self.logger`.

    Attributes:
        layout: The `Layout` that a model is built for.
        point_cloud_range: float32 `[6]` the lowest x, y and z, then the highest, in metres.
        voxel_size: A voxel's size along x, y and z, in metres.
        grid_size: `[3]` the number of voxels along x, y and z.
        point_feature_encoder: Its `num_point_features` is the number of values that the model gets for each point.
    """

    def __init__(
        self,
        dataset_cfg: Mapping[str, Any] | None = None,
        class_names: Sequence[str] | None = None,
        training: bool = True,
        root_path: Path | str | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        self.dataset_cfg = dataset_cfg
        self.class_names = class_names
        self.training = training
        self.logger = logger
        if root_path is None:
            root_path = Path((dataset_cfg or {}).get("DATA_PATH", "."))
        self.root_path = root_path
        if dataset_cfg is None or class_names is None:
            return

        self._pipeline = Pipeline(plain(dataset_cfg), class_names, training, _source_class_for(dataset_cfg))
        self._attached = not self._pipeline.needs_source
        self.layout = self._pipeline.layout
        grid = self.layout.grid
        self.point_cloud_range = np.array(grid.point_range, np.float32)
        self.voxel_size = list(grid.voxel_size)
        self.grid_size = np.array(grid.cells)
        self.depth_downsample_factor = None
        self.point_feature_encoder = SimpleNamespace(num_point_features=self.layout.channels)

    @property
    def mode(self) -> str:
        """`train` or `test`, which is the key of this split in blocks such as DATA_SPLIT."""
        if self.training:
            return "train"
        return "test"

    def prepare_data(self, data_dict: Sample) -> Sample:
        """Augment and voxelise one frame. Its random draws follow numpy's global generator.

        Args:
            data_dict: `points` `[N, C]` in the LiDAR frame, and optionally `gt_boxes` `[M, 7 or 9]` with `gt_names`
                `[M]`. Other keys pass through.

        Returns:
            A new dict of arrays: `points`; `voxels`, `voxel_coords` and `voxel_num_points` if the config makes voxels;
            and, if boxes were given, `gt_boxes` with a last column for the class, counted from 1.
        """
        scene = as_scene(data_dict)
        scene = scene.replace(points=finite_points(scene.points))
        return self._as_sample(self._run_pipeline(scene), data_dict)

    @staticmethod
    def collate_batch(batch_list: Sequence[Sample], _unused: bool = False) -> Sample:
        """Join samples into a batch of arrays, for `load_data_to_gpu`.

        Args:
            batch_list: What `prepare_data` returned for each frame.
            _unused: Has no effect.

        Returns:
            The batch, with its `batch_size`. Points and voxel coordinates get a first column for their frame, and
            boxes are padded with zeros. Other values are stacked, or listed if their shapes differ.
        """
        batch: Sample = {key: _join(key, [sample[key] for sample in batch_list]) for key in batch_list[0]}
        batch["batch_size"] = len(batch_list)
        return batch

    @staticmethod
    def generate_prediction_dicts(
        batch_dict: Sample, pred_dicts: Sequence[Sample], class_names: Sequence[str], output_path: Path | None = None
    ) -> list[Sample]:
        """Convert a model's detections to the records of OpenPCDet's `result.pkl`.

        Args:
            batch_dict: The batch, for its `frame_id`.
            pred_dicts: Each frame's `pred_boxes`, `pred_scores` and `pred_labels`.
            class_names: The config's CLASS_NAMES.
            output_path: Has no effect; `pcdet test` writes a benchmark's files.

        Returns:
            For each frame, arrays `name`, `score`, `boxes_lidar` and `pred_labels`, and its `frame_id`.
        """
        records = []
        for frame_id, detections in zip(batch_dict["frame_id"], pred_dicts, strict=True):
            labels = _as_array(detections["pred_labels"])
            record = {
                "name": np.array(class_names)[labels - 1],
                "score": _as_array(detections["pred_scores"]),
                "boxes_lidar": _as_array(detections["pred_boxes"]),
                "pred_labels": labels,
                "frame_id": frame_id,
            }
            records.append(record)
        return records

    @cached_property
    def _source(self) -> Source:
        """Built on first use, so that a script without data on disk never needs it."""
        root = find_data_folder(self.root_path, None)
        return self._pipeline.source_class(self._pipeline.settings, root, self.training, self.layout.class_names)

    def _run_pipeline(self, scene: Scene) -> Scene:
        rng = np.random.default_rng(np.random.randint(1 << 31))  # noqa: NPY002  (scripts seed this one)
        with on_the_host():
            if not self._attached:
                self._pipeline.attach(self._source)
                self._attached = True
            return self._pipeline(scene, rng)

    def _as_sample(self, scene: Scene, given: Sample) -> Sample:
        """The keys that were `given`, updated from the processed scene."""
        sample = {key: value for key, value in given.items() if key != "gt_names"}
        sample["points"] = scene.points
        sample["use_lead_xyz"] = True
        if "gt_boxes" in given:
            sample["gt_boxes"] = scene.boxes_with_classes(self.layout.class_names)
        if scene.image_from_lidar is not None:
            sample["image_from_lidar"] = scene.image_from_lidar
        if has_images(scene):
            sample |= camera_arrays(scene.cameras)
        if scene.voxels is not None:
            sample["voxels"] = scene.voxels.points.numpy()
            sample["voxel_coords"] = scene.voxels.coords.numpy()
            sample["voxel_num_points"] = scene.voxels.counts.numpy()
        return sample


def _source_class_for(dataset_cfg: Mapping[str, Any]) -> type[Source]:
    """A script may build its own class without registering it, so an unknown DATASET is no error here."""
    name = dataset_cfg.get("DATASET")
    if name in SOURCES:
        return source_class(name)
    return TemplateSource


def _join(key: str, values: list[Any]) -> Array | list[Any]:
    if key in ("points", "voxel_coords", "lifted_points", "lifted_pixels"):
        return with_frame_column(values)
    if key in ("voxels", "voxel_num_points"):
        return np.concatenate(values)
    if key == "gt_boxes":
        return padded(values)
    try:
        return np.stack(values)
    except ValueError:
        return values


def _as_array(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().numpy()


class SourceDataset(DatasetTemplate):
    """The frames of the `Source` that DATASET names. OpenPCDet's `KittiDataset` and its like are this class."""

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Sample:
        scene = self._source.load(int(self._indices[index]))
        given: Sample = {"frame_id": scene.frame_id}
        if self._source.labelled:
            given["gt_boxes"] = scene.boxes
        return self._as_sample(self._run_pipeline(scene), given)

    @cached_property
    def _indices(self) -> Array:
        """The source's frames that make up an epoch."""
        if isinstance(self._source, TemplateSource):  # which would ask this class for them, without end
            raise ConfigError(
                f"{type(self).__name__} cannot tell which data set to read, since DATASET names no subclass of Source",
                fix="to change a data set, subclass its source, such as pcdet.datasets.kitti.KittiSource, and register "
                "that with pcdet.datasets.register_dataset",
            )
        if self.training:
            return self._source.training_indices(np.random.default_rng(0))
        return np.arange(len(self._source))


def build_dataloader(
    dataset_cfg: Mapping[str, Any],
    class_names: Sequence[str],
    batch_size: int,
    dist: bool,
    root_path: Path | None = None,
    workers: int = 4,
    seed: int | None = None,
    logger: logging.Logger | None = None,
    training: bool = True,
    merge_all_iters_to_one_epoch: bool = False,
    total_epochs: int = 0,
) -> tuple[DatasetTemplate, DataLoader[Sample], DistributedSampler[Sample] | None]:
    """Build the data set that a config names, and a torch `DataLoader` for it.

    Args:
        dataset_cfg: The config's DATA_CONFIG.
        class_names: The config's CLASS_NAMES.
        batch_size: The number of frames in a batch, on each rank.
        dist: Whether the ranks of the process group share the frames.
        root_path: The data's folder. By default, DATA_PATH.
        workers: The number of loader processes.
        seed: Seeds the order of the frames.
        logger: Passed on to the data set.
        training: Whether to take the training split, shuffled and augmented.
        merge_all_iters_to_one_epoch: Must be false.
        total_epochs: Has no effect.

    Returns:
        The data set, its loader, and with `dist` its sampler.

    Raises:
        ConfigError: If DATASET is unknown, or `merge_all_iters_to_one_epoch` is true.
    """
    if merge_all_iters_to_one_epoch:
        problem = "merge_all_iters_to_one_epoch is not implemented here"
        raise ConfigError(problem, fix="pass False, and loop over epochs")
    dataset_class = SOURCES.lookup(dataset_cfg.get("DATASET"), "DATA_CONFIG.DATASET")
    if issubclass(dataset_class, Source):
        dataset_class = SourceDataset
    dataset = dataset_class(
        dataset_cfg=dataset_cfg, class_names=class_names, training=training, root_path=root_path, logger=logger
    )
    sampler = None
    if dist:
        sampler = DistributedSampler[Sample](dataset, shuffle=training, seed=seed or 0)
    generator = None
    if seed is not None:
        generator = torch.Generator().manual_seed(seed)
    loader = DataLoader(
        dataset,
        batch_size,
        shuffle=training and not dist,
        sampler=sampler,
        num_workers=workers,
        collate_fn=dataset.collate_batch,
        generator=generator,
    )
    len(dataset)  # prepares the data once, before any worker starts
    return dataset, loader, sampler
