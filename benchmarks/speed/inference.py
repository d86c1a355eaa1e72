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

from benchmarks.speed.backbones import FRAMES
from benchmarks.speed.inputs import ROOT, Inputs
from benchmarks.speed.measure import Figure, alternate, check_equal, per_item, threads
from pcdet.datasets.loading.frame_dataset import Request

_CANDIDATES = 500  # anchors above the threshold, about as many as a trained model has


def scan_to_boxes(inputs: Inputs) -> Iterator[Figure]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scans = _write_inputs(inputs, folder)
        jobs = {}
        for name, checkout in ({"pcdet": ROOT} | ({"baseline": inputs.baseline} if inputs.baseline else {})).items():
            command = [sys.executable, str(Path(__file__).with_name("predictor.py")), str(folder / "model.pth")]
            env = os.environ | {"PYTHONPATH": str(checkout)}
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
            jobs[name] = partial(_detect, stack.enter_context(process), scans)
        found = [job() for job in jobs.values()]
        check_equal("the two checkouts' boxes", found[0], found[-1], 1e-5)
        times = alternate(jobs, inputs.rounds)
    detail = f"{sum(map(len, found[0])) / FRAMES:.0f} boxes a scan"
    yield Figure("Scan to boxes, two threads", times["pcdet"].scaled(1 / FRAMES), "ms", detail)
    if inputs.baseline:
        speed = times["baseline"] / times["pcdet"]
        yield Figure("The same, with the same boxes", speed, "x the baseline", per_item(times, FRAMES), at_least=1.5)


@threads(2)
@torch.no_grad()
def _write_inputs(inputs: Inputs, folder: Path) -> list[Path]:
    """Scans cut to the camera's view, and random weights whose statistics and scores are those of real use."""
    model: Any = inputs.second()
    samples = inputs.experiment.samples(training=False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1
            layer.bias.normal_(std=0.2)
    _, predictions = model.first_stage(samples.load(Request(0, [0])).batch)
    threshold = torch.tensor(model.settings.post_processing.score_thresh).logit()
    model.dense_head.conv_cls.bias += (
        threshold - predictions.logits.amax(2).flatten().topk(_CANDIDATES).values[-2:].mean()
    )
    torch.save({"model_state": model.state_dict(), "config": inputs.experiment.config}, folder / "model.pth")
    source, scans = samples.source, [folder / f"{number}.npy" for number in range(FRAMES)]
    for number, path in enumerate(scans):
        index = number * len(source) // FRAMES
        np.save(path, source.load(index).points)
    return scans


def _detect(process: Any, scans: Sequence[Path]) -> list[torch.Tensor]:
    """Each scan's boxes and scores, by position: scores that nearly tie may change places."""
    found = []
    for scan in scans:
        print(scan, file=process.stdin, flush=True)
        found.append(torch.tensor(sorted(json.loads(process.stdout.readline()))))
    return found
