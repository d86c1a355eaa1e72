"""The conventions are in `pcdet.datasets.conventions`."""  # RENAME

from pcdet.datasets.conventions import LabelSettings, ScanSettings  # RENAME

__all__ = ["LabelSettings", "ScanSettings"]
