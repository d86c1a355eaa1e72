"""One detector class, assembled from the slots of a config's MODEL block."""

from pcdet.models import backbones_2d, backbones_3d, dense_heads, keypoints, map_to_bev, roi_heads, vfe  # noqa: F401  (they register)
from pcdet.models.batch import Batch, batch_to_device
from pcdet.models.component import Component, DenseHead, Layout, register
from pcdet.models.detector import Detector
from pcdet.models.network import build_network, load_data_to_gpu, model_fn_decorator
from pcdet.models.post_processing import Candidates, Detections
from pcdet.models.weights import load_weights

__all__ = [
    "Batch",
    "Candidates",
    "Component",
    "DenseHead",
    "Detections",
    "Detector",
    "Layout",
    "batch_to_device",
    "build_network",
    "load_data_to_gpu",
    "load_weights",
    "model_fn_decorator",
    "register",
]
