"""Whole models in each precision: their loss beside plain torch's, a few guarded steps, and detection.

The weights are random. Times are medians in milliseconds, for a batch that is loaded already.
"""

import argparse
import copy
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu_check.sizes import CENTERPOINT_REHEARSAL, PV_RCNN_REHEARSAL, REHEARSAL, SMALL_REHEARSALS
from benchmarks.gpu_check.workbench import ROOT, expect
from benchmarks.gpu_timings import milliseconds
from harness.kernel_checks import tf32
from pcdet.config import load_config
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.experiment import Experiment
from pcdet.inference.detection import detect
from pcdet.models import Batch, Detector, batch_to_device
from pcdet.models.memory_format import place_model
from pcdet.ops import use_backend
from pcdet.runtime.devices import autocast, choose_device, seed_everything
from pcdet.runtime.incidents import Incident
from pcdet.training import GuardedStep
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import OptimizationSettings

# Configs of `cfgs/kitti_models`, each with what shrinks it for a rehearsal.
MODELS = {"second": REHEARSAL, "centerpoint": CENTERPOINT_REHEARSAL, "pv_rcnn": PV_RCNN_REHEARSAL}

_FRAMES = 2
_REPEATS = 4
_GRADIENT_TOLERANCE = 0.05  # of its norm, in float32, where rounding flips only a few ReLUs


class Precision(NamedTuple):
    """A type for autocast, and how far the first stage's loss may then be from float32's, as a share of that."""

    amp_dtype: torch.dtype | None
    tolerance: float


PRECISIONS = {
    "float32": Precision(None, 1e-3),
    "float16": Precision(torch.float16, 2e-2),
    "bfloat16": Precision(torch.bfloat16, 1e-1),
}


def load_experiment(name: str, data: Path, device: torch.device) -> Experiment:
    """A model's config, which is shrunk for the CPU's rehearsal."""
    path = ROOT / "cfgs" / "kitti_models" / f"{name}.yaml"
    if name in SMALL_REHEARSALS:
        path = ROOT / "benchmarks" / "heads" / f"{name}.yaml"
    overrides: dict[str, object] = {"DATA_CONFIG.DATA_PATH": data}
    if device.type == "cpu":
        overrides |= {**MODELS, **SMALL_REHEARSALS}[name]
    return Experiment(load_config(path, [(key, str(value)) for key, value in overrides.items()]), path)


class ModelCheck:
    """One model with one batch, and what plain torch makes of them in float32 with the usual memory format."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        seed_everything(0)
        self._device = device
        self._settings = parse_settings(OptimizationSettings, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
        self._model = experiment.build_model()
        samples = experiment.samples(training=True).for_model(self._model)
        self._batch: Batch = samples.load(Request(0, range(_FRAMES))).batch or {}
        with use_backend("torch"):
            self._loss, self._gradient = self._first_stage(copy.deepcopy(self._model).to(device), amp_dtype=None)

    def run(self, precision: Precision) -> str:
        """Raises `Failed` unless all is well, and returns the figures."""
        model = place_model(copy.deepcopy(self._model), self._device)
        loss, gradient = self._first_stage(model, precision.amp_dtype)
        loss_error = abs(loss / self._loss - 1)
        expect(loss_error <= precision.tolerance, f"the loss is {loss:.6g}, and plain torch's {self._loss:.6g}")
        figures = f"loss off by {loss_error:.1e}"
        if precision.amp_dtype is None:
            gradient_error = float((gradient - self._gradient).norm() / self._gradient.norm())
            expect(gradient_error <= _GRADIENT_TOLERANCE, f"the gradient is off by {gradient_error:.1e} of its norm")
            figures += f", gradient by {gradient_error:.1e}"

        incidents: list[Incident] = []
        step = GuardedStep(
            model,
            build_optimizer(model, self._settings),
            max_grad_norm=self._settings.grad_norm_clip,
            amp_dtype=precision.amp_dtype,
            initial_loss_scale=64,  # the usual one would be halved several times first
            on_incident=incidents.append,
        )
        figures += f"; step {self._measure(partial(step, self._batch))}"
        detection = partial(detect, model.eval(), self._batch, incidents.append, precision.amp_dtype)
        figures += f"; detection {self._measure(detection)}"
        expect(not incidents, f"there were incidents: {'; '.join(map(str, incidents))}")
        return figures

    def _first_stage(self, model: Detector, amp_dtype: torch.dtype | None) -> tuple[float, Tensor]:
        """Its loss and its gradient. A second stage's would differ, since rounding decides among its proposals."""
        batch = batch_to_device(self._batch, self._device)
        with tf32(False):
            with autocast(self._device, amp_dtype):
                if model.dense_head is None:  # the points propose
                    head: Any = model.get_submodule("point_head")
                    arguments: tuple[Any, ...] = (head(model.get_submodule("backbone_3d")(batch)),)
                else:
                    head = model.dense_head
                    arguments = model.first_stage(batch)[::-1]
            loss = torch.stack(list(head.losses(*arguments).values())).sum()
            gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()

    def _measure(self, job: Callable[[], object]) -> str:
        """Its time, and on a GPU its peak of memory and the stalls that torch knows of."""
        if self._device.type != "cuda":
            return f"{milliseconds(job, self._device, repeats=1):.0f} ms"
        time = milliseconds(job, self._device, _REPEATS)
        torch.cuda.reset_peak_memory_stats(self._device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                job()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        stalls = sum("called a synchronizing" in str(warning.message) for warning in caught)
        return f"{time:.1f} ms, {torch.cuda.max_memory_allocated(self._device) / 2**30:.1f} GiB, {stalls} stalls"


def main() -> int:
    """Prints a line for each model and precision, and returns 1 if one has failed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", type=choose_device)
    parser.add_argument("data", type=Path, help="a folder in KITTI's layout")
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join([*MODELS, *SMALL_REHEARSALS]))
    args = parser.parse_args()

    status = 0
    for name in args.names:
        experiment = load_experiment(name, args.data, args.device)
        with experiment.runtime.applied(args.device):
            check = ModelCheck(experiment, args.device)
            for title, precision in PRECISIONS.items():
                if args.device.type == "cuda" and title == "bfloat16" and not torch.cuda.is_bf16_supported(False):
                    print(f"skip {name} in {title}: this GPU lacks that type")
                    continue
                try:
                    print(f"ok   {name} in {title}: {check.run(precision)}")
                except Exception:  # the others are still worth having
                    print(f"FAIL {name} in {title}\n{traceback.format_exc()}")
                    status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
