"""The keys of DATA_CONFIG that all data sets share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from pcdet.config.settings import LowerCaseSettings, Settings
from pcdet.datasets.cameras.settings import CameraSettings, VirtualPointSettings
from pcdet.datasets.conventions import LabelSettings, ScanSettings
from pcdet.structures.geometry import Array

Block = dict[str, Any]  # a step's keys, which the class in its NAME checks
PLAIN_NAME = r"^[^/\\]+$"  # it becomes part of a path, so it must not be one
_XYZ = ("x", "y", "z")


class SplitSettings(LowerCaseSettings):
    """`DATA_CONFIG.DATA_SPLIT`: the names of the two splits."""

    train: str = Field(default="train", pattern=PLAIN_NAME)
    """The split to train on."""

    test: str = Field(default="val", pattern=PLAIN_NAME)
    """The split to validate and test on."""


class InfoFileSettings(LowerCaseSettings):
    """`DATA_CONFIG.INFO_PATH`: info files that OpenPCDet prepared. Without them, pcdet reads the raw data."""

    train: tuple[str, ...] = ()
    """The files that list the training frames, relative to the data folder."""

    test: tuple[str, ...] = ()
    """The files that list the validation or test frames, relative to the data folder."""


class FeatureSettings(LowerCaseSettings):
    """`DATA_CONFIG.POINT_FEATURE_ENCODING`: the values that a point has, and those that the model takes."""

    encoding_type: Literal["absolute_coordinates_encoding"] = "absolute_coordinates_encoding"
    """How a point's values are encoded. There is one way, which passes them on as they are."""

    src_feature_list: tuple[str, ...] = (*_XYZ, "intensity")
    """The names of a stored point's values, in order. They begin with x, y and z."""

    used_feature_list: tuple[str, ...] = (*_XYZ, "intensity")
    """The values of `src_feature_list` that the model takes, in order. They begin with x, y and z."""

    filter_sweeps: Literal[False] = False
    """Dropping sweeps by their time lag is not implemented, so this must be false."""

    @model_validator(mode="after")
    def _check_lists(self) -> "FeatureSettings":
        if self.src_feature_list[:3] != _XYZ or self.used_feature_list[:3] != _XYZ:
            raise ValueError("both lists must begin with x, y, z")
        missing = [name for name in self.used_feature_list if name not in self.src_feature_list]
        if missing:
            raise ValueError(f"used_feature_list has {', '.join(missing)}, which src_feature_list lacks")
        return self


class AugmentorSettings(Settings):
    """`DATA_CONFIG.DATA_AUGMENTOR`: the random changes that are made to training frames."""

    disable_aug_list: tuple[str, ...] = ()
    """The names of augmentations in `AUG_CONFIG_LIST` to leave out."""

    aug_config_list: tuple[Block, ...] = ()
    """The augmentations, in the order in which they run. Each is a block with a `NAME` and its own keys."""


class DataSettings(Settings):
    """`DATA_CONFIG`: where the data is, and how a frame becomes a model's input.

    A data set that needs more keys adds them as fields of a subclass, and names that in `Source.Settings`.

    Attributes:
        has_conventions: Whether the data set reads the keys `SCANS` and `LABELS`. Advice names those keys only if so.
    """

    has_conventions: ClassVar[bool] = False

    dataset: str
    """The name under which the data set is registered, such as `KittiDataset`."""

    data_path: str
    """The data set's folder. A relative path is also looked for above the config file."""

    point_cloud_range: tuple[float, float, float, float, float, float]
    """The space that the model sees, in metres in the LiDAR frame: the lowest x, y and z, then the highest."""

    data_split: SplitSettings = SplitSettings()
    """The names of the training split and the test split."""

    info_path: InfoFileSettings = InfoFileSettings()
    """Info files that OpenPCDet prepared, for each split."""

    point_feature_encoding: FeatureSettings = FeatureSettings()
    """The values that a point has, and those that the model takes."""

    data_augmentor: AugmentorSettings = AugmentorSettings()
    """The augmentations of training. A bare list stands for `AUG_CONFIG_LIST`."""

    data_processor: tuple[Block, ...]
    """The steps that every frame goes through after augmentation, in order, such as voxelisation."""

    frame_fields: tuple[Literal["world_from_lidar", "timestamp", "track_ids"], ...] = ()
    """What scenes and batches are to carry beside points and boxes, of a data set that knows it: the pose, which
    augmentations keep true; the time in nanoseconds; and each box's track id."""

    train_on_negatives: bool = False
    """Whether to train on frames without boxes. Otherwise such a frame gives its place to another."""

    @field_validator("point_cloud_range")
    @classmethod
    def _check_range(cls, bounds: tuple[float, ...]) -> tuple[float, ...]:
        if any(low >= high for low, high in zip(bounds[:3], bounds[3:], strict=True)):
            raise ValueError("give the lowest x, y and z, then the highest x, y and z")
        return bounds

    @field_validator("data_augmentor", mode="before")
    @classmethod
    def _accept_bare_list(cls, block: object) -> object:
        if block is None or isinstance(block, list):
            return {"AUG_CONFIG_LIST": block or ()}
        return block

    @property
    def columns(self) -> int:
        """The number of values that a source gives for each point."""
        return len(self.point_feature_encoding.src_feature_list)

    @property
    def scan_settings(self) -> ScanSettings:
        """How to convert a scan file that is given for prediction. By default, it is taken as it is."""
        return ScanSettings()

    def adapt_lone_scan(self, points: Array) -> None:
        """Do to a scan that is given for prediction what the data set does to its own. By default, that is nothing.

        Args:
            points: float32 `[N, C]` with the columns of `src_feature_list`. They are changed in place.
        """

    @property
    def label_settings(self) -> LabelSettings:
        """The convention of the label files, in which predictions are written too. By default, it is pcdet's."""
        return LabelSettings()

    @property
    def kitti_names(self) -> Mapping[str, str]:
        """The KITTI class that each class is also scored as, beside the LiDAR metric. By default, there is none."""
        return {}

    @property
    def camera_settings(self) -> CameraSettings | None:
        """How to load camera images, or None if there are none to load."""
        return None

    @property
    def lifting_settings(self) -> VirtualPointSettings | None:
        """How to lift 2D detections to points, or None if there are none to lift."""
        return None


class CameraDataSettings(DataSettings):
    """`DATA_CONFIG` of a data set whose `Source` has `cameras`."""

    camera_config: CameraSettings | None = None
    """With this block, each frame has its [camera images](../cameras.md). They are read if the model uses them."""

    virtual_points: VirtualPointSettings | None = None
    """With this block, the 2D detections in those images are lifted to points, as MSMDFusion needs."""

    @model_validator(mode="after")
    def _check_lifting(self) -> "CameraDataSettings":
        if self.lifting_settings is not None and self.camera_settings is None:
            raise ValueError("VIRTUAL_POINTS lifts what is detected in the images, so it needs a CAMERA_CONFIG")
        return self

    @property
    def camera_settings(self) -> CameraSettings | None:
        """The block `CAMERA_CONFIG`, unless it is switched off."""
        if self.camera_config is None or not self.camera_config.use_camera:
            return None
        return self.camera_config

    @property
    def lifting_settings(self) -> VirtualPointSettings | None:
        """The block `VIRTUAL_POINTS`."""
        return self.virtual_points
