"""Argoverse 2 as a source of frames."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat

from pcdet.datasets.argoverse2.logs import ANNOTATIONS, POSES, SWEEPS, index_log, log_names, read_sweep
from pcdet.datasets.sequences.infos import RecordedFrame, SequenceInfos
from pcdet.datasets.sequences.preparation import prepared_from_pickles, prepared_infos
from pcdet.datasets.sequences.source import RecordingSettings, SequenceSource
from pcdet.datasets.sequences.timeline import NO_POSE
from pcdet.datasets.source import register_dataset
from pcdet.errors import DataError
from pcdet.io.points import read_scan
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


class Argoverse2Settings(RecordingSettings):
    """`DATA_CONFIG` of `Argo2Dataset`."""

    evaluate_range: PositiveFloat | None = None
    """The distance in metres within which boxes are scored. Officially it is 150, and for OpenPCDet 200."""

    get_item_list: tuple[Literal["points"], ...] = ("points",)
    """What to load for each frame. Only `points` is implemented."""


@register_dataset("Argo2Dataset")
class Argoverse2Source(SequenceSource):
    """The sensor data set of Argoverse 2 (Wilson et al., 2021), whose recordings are called logs.

    Sweeps are read where the download has them. OpenPCDet's files in INFO_PATH are used if they exist, unless the
    config needs the poses or tracks that they lack.
    """

    Settings = Argoverse2Settings
    benchmark = "argoverse2"

    settings: Argoverse2Settings

    @property
    def split_folder(self) -> Path:
        """Where the split's logs are."""
        if (self.root / self.split).is_dir() and not (self.root / "sensor").is_dir():
            return self.root / self.split
        return self.root / "sensor" / self.split

    def _open_infos(self) -> SequenceInfos:
        paths = self._info_paths()
        settings = self.settings
        needs_logs = settings.sequence_config.enabled or settings.train_with_speed or settings.frame_fields
        if paths and all(path.is_file() for path in paths) and not needs_logs:
            return prepared_from_pickles(self.root, paths, _recordings_of_openpcdet)

        folder = self.split_folder
        names = log_names(folder)
        files = [folder / name / part for name in names for part in (ANNOTATIONS, POSES, SWEEPS)]
        return prepared_infos(
            self.root, self.split, names, files, lambda name: index_log(folder / name, labelled=self.split != "test")
        )

    def _info_paths(self) -> list[Path]:
        """The usual name follows a changed DATA_SPLIT, and another split's name changes the split."""
        names = self.info_files
        if names == (f"argo2_infos_{self.default_split}.pkl",):
            names = (f"argo2_infos_{self.split}.pkl",)
        paths = [self.root / name for name in names]
        match = re.fullmatch(r"argo2_infos_(\w+)\.pkl", " ".join(names))
        if match:
            self.split = match[1]
        elif missing := [path for path in paths if not path.is_file()]:
            fix = "remove INFO_PATH, and pcdet reads the logs"
            raise DataError("the file in INFO_PATH is missing", path=missing[0], fix=fix)
        return paths

    def _frame_id(self, row: int, recording: int) -> str:
        return f"{self.infos.recordings[recording]}/{self.infos.times[row]}"

    def _scan_file(self, row: int) -> Path:
        name = self.infos.scans[row].decode()
        if name.endswith(".bin"):
            return self.root / name
        return self.split_folder / self._recording_name(row) / SWEEPS / name

    def _read_scan(self, row: int) -> Array:
        path = self._scan_file(row)
        if path.suffix == ".bin":
            return read_scan(path, len(self.features))
        return read_sweep(path)


def _recordings_of_openpcdet(infos: list[dict[str, Any]]) -> dict[str, list[RecordedFrame]]:
    """Its frames are in the order of a folder's listing. Despite KITTI's names, its boxes are like pcdet's."""
    logs = defaultdict(list)
    for info in infos:
        log, _, time = info["uuid"].partition("/")
        objects = None
        if "annos" in info:
            annos = info["annos"]
            columns = [np.reshape(annos["location"], (-1, 3)), np.reshape(annos["dimensions"], (-1, 3))]
            boxes = np.column_stack([*columns, annos["rotation_y"]])
            objects = Boxes(
                boxes, names=np.asarray(annos["name"], str), num_points=np.asarray(annos["num_points_in_gt"])
            )
        logs[log].append(RecordedFrame(info["point_cloud"]["velodyne_path"], int(time), NO_POSE, objects))
    return {log: sorted(logs[log], key=lambda frame: frame.time) for log in sorted(logs)}
