"""labelCloud's `_classes.json`, which since version 1.0 says how the labels beside it are written."""

import re
from pathlib import Path
from typing import NamedTuple

from pcdet.io.documents import expecting, read_json


class LabelCloudSettings(NamedTuple):
    """Either is empty if it is not stated."""

    file_format: str = ""  # such as centroid_abs
    version: tuple[int, ...] = ()


def label_cloud_settings(folder: Path) -> LabelCloudSettings:
    """Read those of a folder of labels."""
    path = folder / "_classes.json"
    if not path.is_file():
        return LabelCloudSettings()
    with expecting("labelCloud's list of classes", path):
        content = read_json(path)
        version = str(content.get("created_with", {}).get("version", ""))
        numbers = tuple(int(number) for number in re.findall(r"\d{1,9}", version)[:3])
        return LabelCloudSettings(str(content.get("format", "")), numbers)
