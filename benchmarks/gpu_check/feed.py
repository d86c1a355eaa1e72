"""Compares batches that came from workers, and were uploaded ahead, with the same ones loaded plainly."""

import argparse
import contextlib
import time
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.gpu_check.workbench import expect
from harness.runs import tiny_experiment
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.runtime.devices import choose_device
from pcdet.runtime.prefetch import StagedBatch, to_device

_BATCHES = 12
_BUSY_CYCLES = 200_000_000  # about a tenth of a second
_PAUSE = 0.05  # seconds, in which the workers get ahead


def main() -> None:
    """Raises `Failed` unless every batch is right, and on a GPU some took the fast way."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=choose_device)
    parser.add_argument("data", type=Path, help="a folder in KITTI's layout")
    args = parser.parse_args()
    experiment = tiny_experiment(args.data)
    samples = experiment.samples(training=True).for_model(experiment.build_model())
    requests = [Request(epoch, range(4)) for epoch in range(_BATCHES)]

    copies = []
    pinned = 0
    uploaded_ahead = 0
    with contextlib.closing(load_batches(samples, requests, workers=2, device=args.device)) as batches:
        for loaded in batches:
            batch = loaded.batch or {}
            if args.device.type == "cuda":
                pinned += batch["voxel_features"].is_pinned()
                uploaded_ahead += isinstance(loaded.batch, StagedBatch) and loaded.batch.is_uploading
                torch.cuda._sleep(_BUSY_CYCLES)  # so memory that is reused too early is overwritten before it is read
            on_device = to_device(batch, args.device)
            copies.append({key: value.clone() for key, value in on_device.items() if isinstance(value, Tensor)})
            time.sleep(_PAUSE)

    for request, tensors in zip(requests, copies, strict=True):
        expected = dict(samples.load(request).batch or {})
        for key, tensor in tensors.items():
            torch.testing.assert_close(tensor.cpu(), expected[key], rtol=0, atol=0)
    print(f"{len(copies)} batches are right; {pinned} were pinned, and {uploaded_ahead} uploaded ahead")
    if args.device.type == "cuda":
        expect(pinned == _BATCHES and uploaded_ahead > 0, "the batches went the slow way")


if __name__ == "__main__":
    main()
