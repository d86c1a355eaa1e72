"""Peak memory, and how time and memory grow. It reads /proc, as on Linux."""

import dataclasses
import gc
import math
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.spconv_peer import SpconvBackbone
from benchmarks.speed.backbones import FRAMES, run_backbone
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.measure import Figure, Job, Runs, alternate, per_item
from pcdet import sparse
from pcdet.training.guard.recompute import recomputing

WIDE_ROWS = 290_557  # the input of a strided layer with which spconv has exhausted 24 GB

# Jobs cannot be sent to another process, so that gets the function which makes them.
MakeJobs = Callable[[Inputs], dict[str, Job]]


def against_spconv(inputs: Inputs) -> Iterator[Figure]:
    """The peak of SECOND's backbone, forward and backward: beside spconv's, and with activations recomputed."""
    peaks = _peaks(_backbone_steps, inputs)
    detail = f"{FRAMES} frames; {_describe_peaks(peaks)}"
    yield Figure("Peak memory of the backbone's step", peaks["pcdet"] / peaks["spconv"], "x spconv", detail, at_most=1)
    yield Figure("The same with recomputation", peaks["recomputing"] / peaks["pcdet"], "x without", at_most=0.6)


def scaling(inputs: Inputs) -> Iterator[Figure]:
    """Ten times the input should take about ten times the time and the memory."""
    cases = {
        "SECOND's backbone, 1 and 10 frames": _growing_batch,
        f"A strided layer of 96 to 128 channels, {WIDE_ROWS // 10:,} and {WIDE_ROWS:,} rows": _growing_layer,
    }
    for title, make_jobs in cases.items():
        times = alternate(make_jobs(inputs), inputs.few_rounds)
        peaks = _peaks(make_jobs, inputs)
        yield Figure(f"{title}: time", times["large"] / times["small"], "x", per_item(times, 1), at_most=12)
        yield Figure(f"{title}: memory", peaks["large"] / peaks["small"], "x", _describe_peaks(peaks), at_most=12)


def _describe_peaks(peaks: dict[str, Runs]) -> str:
    return "; ".join(f"{name} {megabytes} MB" for name, megabytes in peaks.items())


def _backbone_steps(inputs: Inputs) -> dict[str, Job]:
    model: Any = inputs.second()
    batch = model.vfe(inputs.batch(*range(FRAMES)))

    def step(backbone: Any, recompute: bool = False) -> None:
        with ExitStack() as stack:
            if recompute:
                stack.enter_context(recomputing(backbone, torch.device("cpu")))
            output = backbone(batch.copy())["encoded_spconv_tensor"]
        output.features.square().sum().backward()

    return {
        "pcdet": partial(step, model.backbone_3d),
        "recomputing": partial(step, model.backbone_3d, recompute=True),
        "spconv": partial(step, SpconvBackbone(model.backbone_3d)),
    }


def _growing_batch(inputs: Inputs) -> dict[str, Job]:
    """SECOND's backbone, forward and backward, on one frame and on ten copies of it."""
    model: Any = inputs.second()
    one_frame = inputs.batch(0)
    ten_frames = {
        "voxels": torch.cat([one_frame["voxels"]] * 10),
        "voxel_num_points": torch.cat([one_frame["voxel_num_points"]] * 10),
        "voxel_coords": _repeat_in_frames(one_frame["voxel_coords"], 10),
        "batch_size": 10,
    }
    return {
        "small": partial(run_backbone, model.backbone_3d, [model.vfe(one_frame)], backward=True),
        "large": partial(run_backbone, model.backbone_3d, [model.vfe(ten_frames)], backward=True),
    }


def _repeat_in_frames(coords: Tensor, frames: int) -> Tensor:
    """One frame's sites, `[N, 4]` as (frame, z, y, x), in each of so many frames."""
    return torch.cat([coords + coords.new_tensor([frame, 0, 0, 0]) for frame in range(frames)])


def _growing_layer(inputs: Inputs) -> dict[str, Job]:
    """Forward and backward, tables included, on the sites of SECOND's third stage in as many frames as it takes."""
    model: Any = inputs.second()
    batch = model.vfe(inputs.batch(0))
    stage = model.backbone_3d(batch)["multi_scale_3d_features"]["x_conv3"]
    frames = math.ceil(WIDE_ROWS / len(stage.indices))
    coords = _repeat_in_frames(stage.indices, frames)
    layer = sparse.SparseConv3d(96, 128, kernel_size=3, stride=2, padding=1, bias=False)
    gradient = torch.randn(WIDE_ROWS, 128)

    def step(features: Tensor) -> None:
        leaf = features.detach().requires_grad_()  # a new one, so that its gradient goes with the step
        x = sparse.SparseConvTensor(leaf, coords[: len(features)], stage.spatial_shape, frames)
        output = layer(x).features
        output.backward(gradient[: len(output)])

    return {
        "small": partial(step, torch.randn(WIDE_ROWS // 10, 96)),
        "large": partial(step, torch.randn(WIDE_ROWS, 96)),
    }


def _peaks(make_jobs: MakeJobs, inputs: Inputs) -> dict[str, Runs]:
    """In a new process, whose allocator gives every array back at once, so that each job has to ask for its own."""
    uncached_inputs = dataclasses.replace(inputs)
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(_measure_peaks, make_jobs, uncached_inputs).result()


def _measure_peaks(make_jobs: MakeJobs, inputs: Inputs) -> dict[str, Runs]:
    torch.set_num_threads(1)
    return {name: Runs([peak_of(job)]) for name, job in make_jobs(inputs).items()}


def peak_of(job: Job) -> float:
    """The megabytes of resident memory that a job's second run takes, above what was there before."""
    job()  # loads the kernels, which stay
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, VmHWM
    before = megabytes("VmRSS")
    job()
    return megabytes("VmHWM") - before


def megabytes(key: str) -> float:
    """One of this process's memory figures, such as `VmRSS`."""
    status = Path("/proc/self/status").read_text()
    kilobytes = int(re.findall(rf"{key}:\s*(\d+)", status)[0])
    return kilobytes / 1024
