"""Runs a predictor on the scans of one sequence."""

import math
from typing import Literal

import numpy as np

from pcdet.console import log
from pcdet.datasets.custom.settings import CustomSettings
from pcdet.inference.prediction import Prediction
from pcdet.inference.predictor import Predictor, Threshold
from pcdet.inference.scan_sequences import Scan, ScanSequence
from pcdet.io.ros.clouds import cloud_from_message
from pcdet.io.scans import Cloud
from pcdet.structures.geometry import angles_from_rotation

MountingSource = Literal["tf_static", "config"] | None

_NO_TURN = 1e-3  # radians


def mounted_for(predictor: Predictor, sequence: ScanSequence, source: MountingSource) -> Predictor:
    """The predictor, set to turn a recording's clouds level and forward as its `/tf_static` says.

    By default, a config that was made for the user's own sensor is trusted instead: its range and SCANS.ROTATION are
    for the scans as that sensor gives them.
    """
    if sequence.recording is None or source == "config":
        return predictor
    path = sequence.recording.path
    mounting = sequence.recording.mounting()
    if mounting is None:
        if source == "tf_static":
            log.warning(
                f"{path}: no static transforms lead from the clouds' frame to base_link, so they are not turned"
            )
        return predictor

    vehicle_frame, rotation = mounting
    angles = angles_from_rotation(rotation)
    if source is None and np.abs(angles).max() < _NO_TURN:
        return predictor
    roll, pitch, yaw = (f"{math.degrees(angle):.1f}°" for angle in angles)
    turn = f"{path}: /tf_static has the sensor at roll {roll}, pitch {pitch} and yaw {yaw} against {vehicle_frame}."
    settings = predictor.data_settings
    if source is None and (isinstance(settings, CustomSettings) or any(settings.scan_settings.rotation)):
        log.info(
            f"{turn} The model's own DATA_CONFIG.SCANS is used instead; for another sensor, add --mounting tf_static"
        )
        return predictor
    log.info(f"{turn} The clouds are turned by that for the model, and the boxes are turned back")
    return predictor._with_scan_keys({"ROTATION": angles})


def read_scan(predictor: Predictor, scan: Scan) -> Cloud:
    """Read a file or decode a message, with the fields that the predictor's config names."""
    if scan.message is None:
        return predictor.read(scan.path)
    return cloud_from_message(scan.message, predictor._scan_settings.fields, scan.path)


def detect_in(predictor: Predictor, scan: Scan, threshold: Threshold) -> Prediction:
    """Find the objects in one scan. A file may have its cameras beside it."""
    if scan.message is None:
        return predictor(scan.path, threshold)
    return predictor._predict(read_scan(predictor, scan), threshold, None, scan.path)
