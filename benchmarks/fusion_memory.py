"""Measures the memory of the fusion models' largest parts, at full size and on a CPU. It reads /proc, as on Linux.

    MALLOC_MMAP_THRESHOLD_=65536 python -m benchmarks.fusion_memory

The variable makes the allocator give every array back at once, so that each job has to ask for its own. It exits with 1
if a figure misses its bar.
"""

import os
import resource
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.speed.memory import WIDE_ROWS, megabytes, peak_of
from pcdet.config import load_config
from pcdet.config.paths import SHIPPED_ROOT
from pcdet.datasets import Pipeline, Scene, collate
from pcdet.models import Batch, Detector
from pcdet.models.fusion import gated_conv
from pcdet.models.fusion.frustum import frustum_cells
from pcdet.models.fusion.partners import find_partners
from pcdet.runtime.incidents import Action, Incident
from pcdet.structures import Camera, Detection2D
from pcdet.structures.geometry import turns_about_z
from pcdet.training import GuardedStep

_POOLING_BAR = 150  # MB for a frame
_SEARCH_BAR = 200  # MB
_ALLOWED_SHARE = 0.8  # of what the step takes without a limit
_POINTS = 116_000  # enough for `WIDE_ROWS` sites
_INTRINSICS = np.array([[1260.0, 0, 800], [0, 1260, 490], [0, 0, 1]])
_LOOKING_ALONG_X = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])


def six_cameras(rng: np.random.Generator) -> tuple[Camera, ...]:
    """Cameras like nuScenes', with noise for images and sixteen 2D boxes in each."""
    detections = [Detection2D("car", 0.8, (left, 500, left + 100, 800)) for left in range(0, 1600, 100)]
    cameras = []
    for turn in turns_about_z(np.radians(np.arange(0, 360, 60)))[:, :3, :3]:
        extrinsics = np.column_stack([_LOOKING_ALONG_X @ turn, [0, -0.3, -0.5]])
        image = rng.integers(256, size=(900, 1600, 3), dtype=np.uint8)
        cameras.append(Camera.from_calibration(_INTRINSICS, extrinsics, image, detections=detections))
    return tuple(cameras)


def made_up_frame(name: str) -> tuple[Any, Batch]:
    """A shipped nuScenes model, and one frame of rough ground."""
    rng = np.random.default_rng(0)
    points = np.zeros((_POINTS, 5), np.float32)
    points[:, :2] = rng.normal(0, 15, (_POINTS, 2))
    points[:, 2] = rng.normal(-1.8, 0.4, _POINTS)
    car = np.array([[10, 3, -1, 4.5, 1.9, 1.6, 0.3, 0, 0]], np.float32)
    scene = Scene("made up", points, car, np.array(["car"]), cameras=six_cameras(rng))

    config = load_config(SHIPPED_ROOT / "cfgs" / "nuscenes_models" / f"{name}.yaml")
    pipeline = Pipeline(config.DATA_CONFIG, config.CLASS_NAMES, training=False)
    return Detector(config.MODEL, pipeline.layout), collate([pipeline(scene, rng)], config.CLASS_NAMES)


def pooling() -> bool:
    """BEVFusion's, from the depth network's output to the map and back, with the geometry of the frustum."""
    model, batch = made_up_frame("bevfusion")
    transform = model.vtransform
    predicted = torch.randn(6, transform.depthnet[-1].out_channels, *transform.frustum.shape[1:3])
    gradient = torch.randn(1, transform.layout.channels, transform.axes[0].cells, transform.axes[1].cells)

    def forward_and_backward() -> None:
        cells = frustum_cells(transform.frustum, batch["camera_projections"], transform.axes)
        transform.pool(predicted.detach().requires_grad_(), cells).backward(gradient)

    peak = peak_of(forward_and_backward)
    print(f"BEVFusion's pooling, forward and backward: {peak:.0f} MB (bar {_POOLING_BAR})")
    return peak < _POOLING_BAR


def partner_search(model: Any, batch: Batch) -> bool:
    """The largest peak over MSMDFusion's four scales."""
    sites: list[int] = []
    hook = model.fuser.scale_2.downscale.register_forward_pre_hook(
        lambda _, inputs: sites.append(len(inputs[0].indices))
    )
    with mock.patch.object(gated_conv, "find_partners", wraps=find_partners) as search, torch.no_grad():
        model(batch)
    hook.remove()
    peak = max(peak_of(partial(find_partners, *call.args)) for call in search.call_args_list)
    print(f"MSMDFusion's partner search, with {sites[0]:,} sites at the wide layer: {peak:.0f} MB (bar {_SEARCH_BAR})")
    return sites[0] >= WIDE_ROWS and peak < _SEARCH_BAR


def step_under_a_limit(model: Detector, batch: Batch) -> bool:
    """A batch of one frame cannot be split. The step has to run out of memory, and then train on the whole frame."""
    incidents: list[Incident] = []
    step = GuardedStep(model, torch.optim.AdamW(model.parameters(), 1e-6), on_incident=incidents.append)
    needed = peak_of(partial(step, batch))
    allowed = _ALLOWED_SHARE * needed
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int((megabytes("VmSize") + allowed) * 2**20), hard_limit))
    frames = step(batch).frames

    actions = [incident.action for incident in incidents]
    print(
        f"Its step takes {needed:.0f} MB. With {allowed:.0f}, it trains {frames} frame after:", *incidents, sep="\n  "
    )
    return frames == 1 and bool(actions) and Action.THIN not in actions


def main() -> int:
    """Prints the figures, and returns the exit status."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        raise SystemExit(__doc__)
    torch.set_num_threads(1)
    verdicts = [pooling()]
    model, batch = made_up_frame("msmdfusion")
    verdicts += [partner_search(model, batch), step_under_a_limit(model, batch)]
    return int(not all(verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
