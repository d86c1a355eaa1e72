"""Times SECOND's sparse layers, its sparse backbone and a whole step: pcdet's kernels, plain torch, and spconv.

    python -m benchmarks.gpu_timings --cfg cfgs/kitti_models/second.yaml

Times are for forward and backward, in milliseconds: the median, with the device idle before and after. A layer's
time leaves out its tables, and the others include them. The step also has clipping and the optimiser, but no loading.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pcdet.cli import arguments, inputs
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.models import Batch, batch_to_device
from pcdet.models.memory_format import place_model
from pcdet.ops import use_backend
from pcdet.runtime.devices import autocast, choose_device, describe_device
from pcdet.sparse import SparseConvolution, SparseConvTensor
from pcdet.training import GuardedStep
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import OptimizationSettings

PRECISIONS = {"float32": None, "tf32": None, "float16": torch.float16}  # with the type for autocast
Job = Callable[[], object]


def milliseconds(job: Job, device: torch.device, repeats: int) -> float:
    """The first run, which compiles and tunes, does not count unless it is the only one."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:] or times)


def forward_and_backward(module: Any, make_input: Callable[[], Any], amp_dtype: torch.dtype | None) -> Tensor:
    """Of a sparse layer or a sparse backbone."""
    with autocast(next(module.parameters()).device, amp_dtype):
        output = module(make_input())
    if isinstance(output, dict):
        output = output["encoded_spconv_tensor"]
    features = output.features.float()
    features.square().mean().backward()
    return features.detach()


def layer_inputs(backbone: Any, batch: Batch) -> dict[str, tuple[SparseConvolution, SparseConvTensor]]:
    """The first layer of each shape, with its input. That keeps its tables."""
    found: dict[str, tuple[SparseConvolution, SparseConvTensor]] = {}

    def record(layer: Any, inputs: Any) -> None:
        [x] = inputs
        title = f"{type(layer).__name__} {layer.in_channels} to {layer.out_channels}, {len(x.features):,} rows"
        detached = x.replace_feature(x.features.detach().clone().requires_grad_())
        found.setdefault(title, (layer, detached))

    layers = [layer for layer in backbone.modules() if isinstance(layer, SparseConvolution)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    backbone(batch.copy())
    for hook in hooks:
        hook.remove()
    return found


def with_spconv(model: Any, batch: Batch) -> Any:
    """A copy of the model on spconv's own layers, if those run here and agree."""

    def backbone_output(detector: Any) -> Tensor:
        return detector.backbone_3d(batch.copy())["encoded_spconv_tensor"].dense().detach()

    try:
        from benchmarks.spconv_peer import SpconvBackbone

        peer = copy.deepcopy(model)
        peer.backbone_3d = SpconvBackbone(model.backbone_3d)
        ours = backbone_output(model)
        theirs = backbone_output(peer)
    except Exception as error:  # not installed, its CPU build, or not built for this GPU
        print(f"spconv is left out: {type(error).__name__}: {str(error).strip().splitlines()[0]}")
        return None
    difference = float((ours - theirs).norm() / theirs.norm())
    print(f"The backbone's output differs from spconv's by {difference:.1e} of its norm.")
    if not difference < 1e-3:
        raise SystemExit("The two disagree, so their times cannot be compared.")
    return peer


def print_row(title: str, jobs: list[Job], device: torch.device, repeats: int) -> None:
    """`jobs` has pcdet's, which is timed on its kernels and on plain torch, and then perhaps spconv's."""
    ours, *theirs = jobs
    runs = [("cuda", ours), ("torch", ours)] + [("cuda", job) for job in theirs]
    times = []
    for backend, job in runs:
        with use_backend(backend):
            times.append(milliseconds(job, device, repeats))
    others = "".join(f"{value:10.2f} ({value / times[0]:4.1f}x)" for value in times[1:])
    print(f"{title:42}{times[0]:10.2f}{others}", flush=True)


def allow_tf32(allowed: bool, in_spconv_too: bool) -> None:
    """spconv has a switch of its own."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed
    if in_spconv_too:
        import spconv.constants

        spconv.constants.SPCONV_ALLOW_TF32 = allowed


def training_step(model: Any, settings: OptimizationSettings, amp_dtype: torch.dtype | None, batch: Batch) -> Job:
    """A whole guarded step. With a loss scale of 1, no step is retried for an overflow."""
    optimizer = build_optimizer(model, settings)
    step = GuardedStep(
        model, optimizer, max_grad_norm=settings.grad_norm_clip, amp_dtype=amp_dtype, initial_loss_scale=1
    )
    return partial(step, batch)


def main() -> None:
    """Prints a table of times for each precision."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_config_arguments(parser)
    arguments.add_device_argument(parser)
    parser.add_argument("--repeats", type=arguments.at_least(1), default=11)
    args = parser.parse_args()
    experiment = inputs.load_experiment(args)
    device = choose_device(args.device)
    settings = parse_settings(OptimizationSettings, experiment.config["OPTIMIZATION"], "OPTIMIZATION")

    torch.backends.cudnn.benchmark = not experiment.runtime.deterministic
    samples = experiment.samples(training=True)
    model = place_model(experiment.build_model(), device)
    host_batch = samples.for_model(model).load(Request(0, range(settings.batch_size_per_gpu))).batch or {}
    batch = model.get_submodule("vfe")(batch_to_device(host_batch, device))
    frames = "frames"
    if samples.source.simulated:
        frames = "simulated frames"
    print(f"{describe_device(device)}; {batch['batch_size']} {frames} with {len(batch['voxel_coords']):,} voxels")
    peer = with_spconv(model, batch)
    layers = layer_inputs(model.backbone_3d, batch)

    row = partial(print_row, device=device, repeats=args.repeats)
    for precision, amp_dtype in PRECISIONS.items():
        allow_tf32(precision == "tf32", in_spconv_too=peer is not None)
        models: list[Any] = [model]
        if peer and (device.type == "cuda" or amp_dtype is None):  # spconv's CPU build has no half precision
            models.append(peer)

        print(f"\n{precision:42}{'pcdet':>10}{'plain torch':>18}{'spconv':>18}")
        for title, (layer, x) in layers.items():
            row(title, [partial(forward_and_backward, layer, partial(copy.copy, x), amp_dtype)])
        backbones = [detector.backbone_3d for detector in models]
        row(
            "sparse backbone",
            [partial(forward_and_backward, backbone, batch.copy, amp_dtype) for backbone in backbones],
        )
        row("whole step", [training_step(detector, settings, amp_dtype, host_batch) for detector in models])


if __name__ == "__main__":
    main()
