"""Peak memory, and how time and memory grow. It reads /proc, as on Linux."""

import dataclasses
import gc
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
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


def against_spconv(inputs: Inputs) -> Iterator[Figure]:
    peaks = _peaks(_backbone_steps, inputs)
    detail = f"{FRAMES} frames; " + "; ".join(f"{name} {size} MB" for name, size in peaks.items())
    yield Figure("Peak memory of the backbone's step", peaks["pcdet"] / peaks["spconv"], "x spconv", detail, at_most=1)
    yield Figure("The same with recomputation", peaks["recomputing"] / peaks["pcdet"], "x without", at_most=0.6)


def scaling(inputs: Inputs) -> Iterator[Figure]:
    for title, make_jobs in (
        ("SECOND's backbone, 1 and 10 frames", _growing_batch),
        (f"A strided layer of 96 to 128 channels, {WIDE_ROWS // 10:,} and {WIDE_ROWS:,} rows", _growing_layer),
    ):
        times, peaks = alternate(make_jobs(inputs), max(1, inputs.rounds // 2)), _peaks(make_jobs, inputs)
        sizes = "; ".join(f"{name} {size} MB" for name, size in peaks.items())
        yield Figure(f"{title}: time", times["large"] / times["small"], "x", per_item(times, 1), at_most=12)
        yield Figure(f"{title}: memory", peaks["large"] / peaks["small"], "x", sizes, at_most=12)


def _backbone_steps(inputs: Inputs) -> dict[str, Job]:
    model: Any = inputs.second()
    batch, ours = model.vfe(inputs.batch(*range(FRAMES))), model.backbone_3d

    def step(backbone: Any, recompute: bool = False) -> None:
        with recomputing(backbone, torch.device("cpu")) if recompute else nullcontext():
            output = backbone(batch.copy())["encoded_spconv_tensor"]
        output.features.square().sum().backward()

    steps = {"pcdet": (ours,), "recomputing": (ours, True), "spconv": (SpconvBackbone(ours),)}
    return {name: partial(step, *arguments) for name, arguments in steps.items()}


def _growing_batch(inputs: Inputs) -> dict[str, Job]:
    model: Any = inputs.second()
    one = inputs.batch(0)
    ten = {key: torch.cat([one[key]] * 10) for key in ("voxels", "voxel_num_points")}
    batches = {"small": one, "large": {**ten, "voxel_coords": _in_frames(one["voxel_coords"], 10), "batch_size": 10}}
    return {name: partial(run_backbone, model.backbone_3d, [model.vfe(own)], True) for name, own in batches.items()}


def _in_frames(coords: Tensor, frames: int) -> Tensor:
    return torch.cat([coords + coords.new_tensor([frame, 0, 0, 0]) for frame in range(frames)])


def _growing_layer(inputs: Inputs) -> dict[str, Job]:
    """Forward and backward, tables included, on the sites of SECOND's third stage in as many frames as it takes."""
    model: Any = inputs.second()
    stage = model.backbone_3d(model.vfe(inputs.batch(0)))["multi_scale_3d_features"]["x_conv3"]
    frames, layer = -(-WIDE_ROWS // len(stage.indices)), sparse.SparseConv3d(96, 128, 3, 2, 1, bias=False)
    coords, gradient = _in_frames(stage.indices, frames), torch.randn(WIDE_ROWS, 128)

    def step(features: Tensor) -> None:
        x = sparse.SparseConvTensor(
            features.detach().requires_grad_(), coords[: len(features)], stage.spatial_shape, frames
        )
        output = layer(x).features
        output.backward(gradient[: len(output)])

    return {
        name: partial(step, torch.randn(rows, 96)) for name, rows in (("small", WIDE_ROWS // 10), ("large", WIDE_ROWS))
    }


def _peaks(make_jobs: Callable[[Inputs], dict[str, Job]], inputs: Inputs) -> dict[str, Runs]:
    """In a new process, whose allocator gives every array back at once, so that each job has to ask for its own."""
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"), fresh:
        return fresh.submit(_measure_peaks, make_jobs, dataclasses.replace(inputs)).result()


def _measure_peaks(make_jobs: Callable[[Inputs], dict[str, Job]], inputs: Inputs) -> dict[str, Runs]:
    """Megabytes of resident memory above what was there before."""
    torch.set_num_threads(1)
    peaks = {}
    for name, job in make_jobs(inputs).items():
        job()
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = _megabytes("VmRSS")
        job()
        peaks[name] = Runs([_megabytes("VmHWM") - before])
    return peaks


def _megabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
