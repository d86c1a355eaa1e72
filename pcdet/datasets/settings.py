"""The keys of DATA_CONFIG that all data sets share."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from pcdet.config.settings import LowerCaseSettings, Settings

Block = dict[str, Any]


class Splits(LowerCaseSettings):
    train: str = Field(default="train", pattern=r"^[^/\\]+$")
    test: str = Field(default="val", pattern=r"^[^/\\]+$")


class InfoFiles(LowerCaseSettings):
    train: tuple[str, ...] = ()
    test: tuple[str, ...] = ()


class Features(LowerCaseSettings):
    encoding_type: Literal["absolute_coordinates_encoding"] = "absolute_coordinates_encoding"
    src_feature_list: tuple[str, ...] = ("x", "y", "z", "intensity")
    used_feature_list: tuple[str, ...] = ("x", "y", "z", "intensity")
    filter_sweeps: Literal[False] = False

    @model_validator(mode="after")
    def _used_from_source(self) -> "Features":
        if {self.src_feature_list[:3], self.used_feature_list[:3]} != {("x", "y", "z")}:
            raise ValueError("both lists must begin with x, y, z")
        if missing := [name for name in self.used_feature_list if name not in self.src_feature_list]:
            raise ValueError(f"used_feature_list has {', '.join(missing)}, which src_feature_list lacks")
        return self


class Augmentor(Settings):
    disable_aug_list: tuple[str, ...] = ()
    aug_config_list: tuple[Block, ...] = ()


class DataSettings(Settings):
    dataset: str
    data_path: str
    point_cloud_range: tuple[float, float, float, float, float, float]
    data_split: Splits = Splits()
    info_path: InfoFiles = InfoFiles()
    point_feature_encoding: Features = Features()
    data_augmentor: Augmentor = Augmentor()
    data_processor: tuple[Block, ...]
    train_on_negatives: bool = False  # otherwise a frame without boxes gives its place to another

    @field_validator("point_cloud_range")
    @classmethod
    def _lowest_first(cls, bounds: tuple[float, ...]) -> tuple[float, ...]:
        if any(low >= high for low, high in zip(bounds[:3], bounds[3:], strict=True)):
            raise ValueError("give the lowest x, y and z, then the highest x, y and z")
        return bounds

    @field_validator("data_augmentor", mode="before")
    @classmethod
    def _bare_list(cls, block: Any) -> Any:
        return {"AUG_CONFIG_LIST": block or ()} if block is None or isinstance(block, list) else block

    @property
    def columns(self) -> int:
        """The values stored for each point."""
        return len(self.point_feature_encoding.src_feature_list)
