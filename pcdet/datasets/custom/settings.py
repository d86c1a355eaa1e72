"""The keys of DATA_CONFIG for a folder of the user's own."""

from collections.abc import Mapping

from pydantic import model_validator

from pcdet.datasets.conventions import LabelSettings, ScanSettings
from pcdet.datasets.custom.splits import Span
from pcdet.datasets.sequences.merging import NO_SEQUENCE, SequenceSettings, as_present_scan
from pcdet.datasets.settings import CameraDataSettings
from pcdet.structures.geometry import Array


class CustomSettings(CameraDataSettings):
    """`DATA_CONFIG` of `CustomDataset`."""

    has_conventions = True

    scans: ScanSettings = ScanSettings()
    """How to turn a scan file into the points that the model takes."""

    labels: LabelSettings = LabelSettings()
    """How the boxes and names in the label files differ from pcdet's."""

    held_out: tuple[Span, ...] | None = None
    """The frames to validate on, as `[[first, last], ...]`; the others train. Without it, `ImageSets/<split>.txt`
    lists each split."""

    fov_points_only: bool = False
    """Whether to keep only the points that fall in the camera's image. It applies to data in the KITTI layout."""

    map_class_to_kitti: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    """Maps class names to KITTI's, as in `{Vehicle: Car}`. KITTI's AP is then reported for those classes too."""

    poses: str | None = None
    """The name of each recording's file of poses, such as `poses.txt`. It has a line for each scan."""

    sequence_config: SequenceSettings = NO_SEQUENCE
    """With this block and `POSES`, earlier scans are merged into each frame."""

    train_with_speed: bool = False
    """Whether boxes have velocities, which are worked out from `POSES` and the labels' track ids."""

    @model_validator(mode="after")
    def _check_sequence(self) -> "CustomSettings":
        if self.poses is None and (self.sequence_config.enabled or self.train_with_speed):
            raise ValueError("SEQUENCE_CONFIG and TRAIN_WITH_SPEED need POSES, the name of the file of poses")
        has_time_column = self.sequence_config.enabled and not self.sequence_config.onehot_timestamp
        if has_time_column and self.point_feature_encoding.src_feature_list[-1] != "timestamp":
            raise ValueError("with SEQUENCE_CONFIG, both lists of POINT_FEATURE_ENCODING must end in timestamp")
        if len(self.scan_features) < 3:
            raise ValueError("with ONEHOT_TIMESTAMP, src_feature_list must end in a feature for each scan")
        return self

    @property
    def scan_features(self) -> tuple[str, ...]:
        """Those of `src_feature_list` that are read from a scan, and not added by merging."""
        features = self.point_feature_encoding.src_feature_list
        if self.sequence_config.enabled:
            return features[: -self.sequence_config.time_columns]
        return features

    def adapt_lone_scan(self, points: Array) -> None:
        """Mark it as the present scan."""
        as_present_scan(points, self.sequence_config)

    @property
    def scan_settings(self) -> ScanSettings:
        """The block `SCANS`."""
        return self.scans

    @property
    def label_settings(self) -> LabelSettings:
        """The block `LABELS`."""
        return self.labels

    @property
    def kitti_names(self) -> Mapping[str, str]:
        """The block `MAP_CLASS_TO_KITTI`."""
        return self.map_class_to_kitti
