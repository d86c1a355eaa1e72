"""ONCE as a source of frames."""

from pathlib import Path
from typing import Literal

from pcdet.datasets.once.sequences import description_file, read_sequence, recordings_of_openpcdet, split_sequences
from pcdet.datasets.sequences.infos import SequenceInfos
from pcdet.datasets.sequences.preparation import prepared_from_pickles, prepared_infos
from pcdet.datasets.sequences.source import RecordingSettings, SequenceSource
from pcdet.datasets.settings import InfoFileSettings
from pcdet.datasets.source import register_dataset
from pcdet.errors import DataError
from pcdet.io.points import check_scan, read_scan
from pcdet.structures.geometry import Array


class SplitInfoFileSettings(InfoFileSettings):
    """`DATA_CONFIG.INFO_PATH` of ONCE, whose keys are the splits: `test` serves the test split alone."""

    val: tuple[str, ...] = ()
    """The files that list the validation frames, relative to the data folder."""

    def of_split(self, split: str) -> tuple[str, ...]:
        """The files of a split, if it is one of the three."""
        return {"train": self.train, "val": self.val, "test": self.test}.get(split, ())


class OnceSettings(RecordingSettings):
    """`DATA_CONFIG` of `ONCEDataset`."""

    inert_keys = ("CLOUD_DATA_PATH",)

    info_path: SplitInfoFileSettings = SplitInfoFileSettings()
    """Info files that OpenPCDet prepared, under the name of each split. Without them, the download is read."""

    point_painting: Literal[False] = False
    """Painting points with the scores of a segmentation is not implemented."""

    train_with_speed: Literal[False] = False
    """ONCE has neither velocities nor track ids."""


@register_dataset("ONCEDataset")
class OnceSource(SequenceSource):
    """ONCE (Mao et al., 2021). A split's frames are its labelled ones, or all if it has no labels."""

    Settings = OnceSettings
    benchmark = "once"

    settings: OnceSettings

    def check_scan(self, index: int) -> None:
        """The file is judged by its size, without reading it."""
        check_scan(self.scan_file(index), len(self.features))

    def _open_infos(self) -> SequenceInfos:
        """OpenPCDet's files leave out some frames, which merging would miss."""
        names = self.settings.info_path.of_split(self.split)
        paths = [self.root / name for name in names]
        missing = [path for path in paths if not path.is_file()]
        if paths and not missing and not self.settings.sequence_config.enabled:
            return prepared_from_pickles(self.root, paths, recordings_of_openpcdet)
        if missing and names != (f"once_infos_{self.split}.pkl",):
            fix = "remove INFO_PATH, and pcdet reads the download"
            raise DataError("the file in INFO_PATH is missing", path=missing[0], fix=fix)

        files = {name: description_file(self.root, name) for name in split_sequences(self.root, self.split)}

        def read(name: str) -> SequenceInfos:
            return SequenceInfos.of_recording(name, read_sequence(files[name]))

        return prepared_infos(self.root, self.split, list(files), files.values(), read)

    def _frame_id(self, row: int, recording: int) -> str:
        return self.infos.scans[row].decode()

    def _scan_file(self, row: int) -> Path:
        return self.root / "data" / self._recording_name(row) / "lidar_roof" / f"{self.infos.scans[row].decode()}.bin"

    def _read_scan(self, row: int) -> Array:
        return read_scan(self._scan_file(row), len(self.features))
