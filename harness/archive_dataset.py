"""A data set from outside, written against public names only. All its frames are in one file."""

import numpy as np

from pcdet.datasets import DataSettings, Source, register_dataset
from pcdet.errors import DataError


class ArchiveSettings(DataSettings):
    archive: str = "frames.npz"


@register_dataset("ArchiveDataset")
class ArchiveSource(Source):
    Settings = ArchiveSettings

    def __init__(self, settings, root, training, class_names):
        super().__init__(settings, root, training, class_names)
        self.frame_ids = self.read(self.split).tolist()

    def points(self, index, rng=None):
        return self.read(f"{self.frame_ids[index]}/points")

    def labels(self, index):
        frame_id = self.frame_ids[index]
        return self.read(f"{frame_id}/boxes"), self.read(f"{frame_id}/names")

    def read(self, key):
        path = self.root / self.settings.archive
        with np.load(path) as archive:
            if key not in archive:
                raise DataError(f"{key} is missing", path=path, fix="write the archive again")
            return archive[key]
