"""Running a trained detector on scans, and saving what it finds."""

from pcdet.inference.prediction import Prediction
from pcdet.inference.predictor import Predictor, UnfamiliarScanWarning
from pcdet.inference.tracking.tracker import Tracker, Tracks
from pcdet.io.ros.clouds import cloud_from_message
from pcdet.io.ros.detections import detections_message, markers_message
from pcdet.io.scans import Cloud, read_cloud

__all__ = [
    "Cloud",
    "Prediction",
    "Predictor",
    "Tracker",
    "Tracks",
    "UnfamiliarScanWarning",
    "cloud_from_message",
    "detections_message",
    "markers_message",
    "read_cloud",
]
