"""OpenPCDet's import path for `pcdet.compat.calibration_kitti`."""

from pcdet.compat.calibration_kitti import Calibration, get_calib_from_file

__all__ = ["Calibration", "get_calib_from_file"]
