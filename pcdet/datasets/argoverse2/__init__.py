"""Argoverse 2's sensor data set, from its logs or from the files that OpenPCDet made of them."""

from pcdet.datasets.argoverse2.source import Argoverse2Source

__all__ = ["Argoverse2Source"]
