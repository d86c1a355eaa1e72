"""Running a trained detector on scans, and saving what it finds."""

from pcdet.inference.predictor import Prediction, Predictor, UnfamiliarScanWarning
from pcdet.io.scans import Cloud, read_cloud

__all__ = ["Cloud", "Prediction", "Predictor", "UnfamiliarScanWarning", "read_cloud"]
