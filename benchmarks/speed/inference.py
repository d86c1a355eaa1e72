"""`second.yaml` from a scan to boxes, beside another checkout of pcdet if one is given."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.speed.backbones import FRAMES
from benchmarks.speed.inputs import ROOT, Inputs
from benchmarks.speed.measure import Figure, alternate, check_equal, per_item, threads
from pcdet.datasets.loading.frame_dataset import FrameDataset, Request

_PREDICTOR = Path(__file__).with_name("predictor.py")
_CANDIDATES = 500  # anchors above the threshold, about as many as a trained model has


def scan_to_boxes(inputs: Inputs) -> Iterator[Figure]:
    """Each checkout runs in a process of its own, on the same checkpoint and scans."""
    checkouts = {"pcdet": ROOT}
    if inputs.baseline:
        checkouts["baseline"] = inputs.baseline

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        checkpoint = folder / "model.pth"
        samples = inputs.experiment.samples(training=False)
        _write_checkpoint(inputs, samples, checkpoint)
        scans = _write_scans(samples, folder)

        jobs = {}
        for name, checkout in checkouts.items():
            process = stack.enter_context(_start_predictor(checkout, checkpoint))
            jobs[name] = partial(_detect, process, scans)
        detections = jobs["pcdet"]()
        if inputs.baseline:
            check_equal("the two checkouts' boxes", detections, jobs["baseline"](), 1e-5)
        times = alternate(jobs, inputs.rounds)

    boxes = sum(len(found) for found in detections)
    detail = f"{boxes / FRAMES:.0f} boxes a scan"
    yield Figure("Scan to boxes, two threads", times["pcdet"].scaled(1 / FRAMES), "ms", detail)
    if inputs.baseline:
        speed = times["baseline"] / times["pcdet"]
        yield Figure("The same, with the same boxes", speed, "x the baseline", per_item(times, FRAMES), at_least=1.5)


@threads(2)
@torch.no_grad()
def _write_checkpoint(inputs: Inputs, samples: FrameDataset, path: Path) -> None:
    """Random weights, whose statistics and scores are those of real use."""
    model: Any = inputs.second()
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1  # one frame sets the running statistics
            layer.bias.normal_(std=0.2)
    _, predictions = model.first_stage(samples.load(Request(0, [0])).batch)

    # Shift all scores, so that the threshold falls between the last two of the candidates.
    threshold = torch.tensor(model.settings.post_processing.score_thresh).logit()
    best_logits = predictions.logits.amax(2).flatten().topk(_CANDIDATES).values
    model.dense_head.conv_cls.bias += threshold - best_logits[-2:].mean()
    torch.save({"model_state": model.state_dict(), "config": inputs.experiment.config}, path)


def _write_scans(samples: FrameDataset, folder: Path) -> list[Path]:
    """Scans from all over the split, cut to the camera's view."""
    paths = []
    for number in range(FRAMES):
        index = number * len(samples.source) // FRAMES
        path = folder / f"{number}.npy"
        np.save(path, samples.source.load(index).points)
        paths.append(path)
    return paths


def _start_predictor(checkout: Path, checkpoint: Path) -> subprocess.Popen[str]:
    command = [sys.executable, str(_PREDICTOR), str(checkpoint)]
    env = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)


def _detect(process: subprocess.Popen[str], scans: Sequence[Path]) -> list[Tensor]:
    """Each scan's boxes and scores, `[N, 8]`. They are sorted by position, as scores that nearly tie may swap."""
    assert process.stdin is not None
    assert process.stdout is not None
    detections = []
    for scan in scans:
        print(scan, file=process.stdin, flush=True)
        rows = json.loads(process.stdout.readline())
        detections.append(torch.tensor(sorted(rows)))
    return detections
