"""The keys of DATA_CONFIG that concern cameras."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from pcdet.config.settings import LowerCaseSettings, Settings, chosen_by

Side = Annotated[int, Field(gt=0, le=8192)]
Byte = Annotated[int, Field(ge=0, le=255)]


def _rising(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[0] > limits[1] or limits[1] > 8:
        raise ValueError("give the lowest factor and then the highest, which is at most 8")
    return limits


Factors = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_rising)]


class ImageSettings(Settings):
    """`DATA_CONFIG.CAMERA_CONFIG.IMAGE`: how an image gets the model's size."""

    final_dim: tuple[Side, Side] = (256, 704)
    """The height and the width that the model takes, in pixels. A resized image is cropped to them at its bottom."""

    resize_lim_train: Factors | None = None
    """The range from which training draws the factor that an image is resized by. Without it, each image gets the
    least factor with which it covers `FINAL_DIM`."""

    resize_lim_test: Factors | None = None
    """Likewise for evaluation, which takes the middle of the range."""

    filter: Literal["bicubic", "bilinear"] = "bicubic"
    """How an image is resized."""

    fill: tuple[Byte, Byte, Byte] = (0, 0, 0)
    """The colour of what the crop takes from outside the image."""


class CameraSettings(Settings):
    """`DATA_CONFIG.CAMERA_CONFIG`."""

    use_camera: bool = True
    """With false, it is as if the block were absent."""

    cameras: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The names of the cameras to use, in order. By default, all that a frame has."""

    image: ImageSettings = ImageSettings()
    """How an image gets the model's size."""


class FilePerSplit(LowerCaseSettings):
    """A file for training, and one for evaluation."""

    train: str
    """The file for the training frames."""
    test: str
    """The file for the validation or test frames."""


Files = Annotated[str | FilePerSplit, chosen_by(lambda value: FilePerSplit if isinstance(value, dict) else str)]


class VirtualPointSettings(Settings):
    """`DATA_CONFIG.VIRTUAL_POINTS`: how MSMDFusion's points are lifted from a 2D detector's results."""

    detections_2d: Files | None = None
    """A COCO file of 2D detections, or `{train: FILE, test: FILE}`. A relative path is under the data folder. Without
    it, nuScenes takes the point files that MSMDFusion's authors released."""

    image_list: Files | None = None
    """For `DETECTIONS_2D` that is a bare list of results: the COCO file that names its images and categories."""

    rename: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    """Maps the 2D detector's categories to class names, as in `{person: pedestrian}`."""

    score_thresh: float = Field(default=0, ge=0, le=1)
    """Detections with a lower score are left out."""

    seeds: PositiveInt = 50
    """How many pixels of each detection are lifted."""

    depths: PositiveInt = 6
    """Each of those is lifted to the depths of so many of the nearest scan points in its detection."""

    box_share: float = Field(default=0.7, gt=0, le=1)
    """For a detection without a mask: the share of its box's width and height that stands in for one."""

    frame_dropout: float = Field(default=0, ge=0, lt=1)
    """The share of the training frames that get no lifted points, so that the model learns to do without."""


def file_for_mode(files: str | FilePerSplit | None, training: bool) -> str | None:
    """The one of `files` that applies."""
    if not isinstance(files, FilePerSplit):
        return files
    if training:
        return files.train
    return files.test
