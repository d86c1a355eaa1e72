"""The forms in which Python code can give a scan."""

from pathlib import Path

import numpy as np
import torch

from pcdet.io.scans.cloud import NUMERIC_KINDS, Cloud, FieldNames, as_cloud
from pcdet.structures.geometry import Array

ScanLike = Array | torch.Tensor | Cloud | str | Path


def is_list_of_scans(given: object) -> bool:
    """Whether this is several scans. A list of rows of numbers is one."""
    if not isinstance(given, list | tuple):
        return False
    return all(isinstance(entry, Cloud | str | Path) or _is_table(entry) for entry in given[:1])


def _is_table(entry: object) -> bool:
    if isinstance(entry, np.ndarray) and entry.dtype.names:
        return True
    return getattr(entry, "ndim", 0) >= 2


def given_cloud(scan: Array | torch.Tensor | Cloud, fields: FieldNames) -> Cloud:
    """Make a cloud of a table, an organised cloud `[H, W, C]`, or an array whose named `fields` are picked.

    Raises:
        DataError: If it is none of those.
    """
    if isinstance(scan, Cloud):
        return scan
    if isinstance(scan, torch.Tensor):
        scan = scan.detach().cpu().double().numpy()
    values = np.asarray(scan)
    if values.dtype.names:
        names = [name for name in values.dtype.names if values.dtype[name].kind in NUMERIC_KINDS]
        return as_cloud({name: values[name].reshape(-1) for name in names}, None, fields)
    if values.ndim == 3:
        values = values.reshape(values.shape[0] * values.shape[1], values.shape[2])
    return Cloud.from_columns(values)
