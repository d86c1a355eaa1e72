"""A folder of the user's own scans and labels, read in place."""

from pcdet.datasets.custom.source import CustomSource

__all__ = ["CustomSource"]
