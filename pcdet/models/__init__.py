"""One detector class, assembled from the slots of a config's MODEL block."""

from typing import TYPE_CHECKING

from pcdet.compat import lazy_names
from pcdet.models import (  # noqa: F401  (they register)
    backbones_2d,
    backbones_3d,
    dense_heads,
    fusion,
    image_backbones,
    keypoints,
    map_to_bev,
    roi_heads,
    vfe,
)
from pcdet.models.batch import Batch, batch_to_device
from pcdet.models.component import Component, DenseHead, PointHead, register
from pcdet.models.detector import Detector
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import Candidates, Detections, Selected
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction
from pcdet.models.slots import register_slot
from pcdet.models.weights import load_weights

if TYPE_CHECKING:
    from pcdet.compat.network import build_network as build_network
    from pcdet.compat.network import load_data_to_gpu as load_data_to_gpu
    from pcdet.compat.network import model_fn_decorator as model_fn_decorator
else:
    __getattr__ = lazy_names(
        __name__, {"build_network": "network", "load_data_to_gpu": "network", "model_fn_decorator": "network"}
    )

__all__ = [
    "Batch",
    "Candidates",
    "Component",
    "DenseHead",
    "Detections",
    "Detector",
    "Layout",
    "PointHead",
    "RoIHead",
    "RoIPrediction",
    "Selected",
    "batch_to_device",
    "build_network",
    "load_data_to_gpu",
    "load_weights",
    "model_fn_decorator",
    "register",
    "register_slot",
]
