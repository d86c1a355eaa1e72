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

from pcdet.cli import arguments
from pcdet.config.settings import parse_settings
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.models import Batch, batch_to_device
from pcdet.ops import use_backend
from pcdet.runtime.devices import autocast, choose_device, describe_device
from pcdet.sparse import SparseConvolution, SparseConvTensor
from pcdet.training import GuardedStep
from pcdet.training.optimizers import build_optimizer
from pcdet.training.settings import Optimization

PRECISIONS = {"float32": None, "tf32": None, "float16": torch.float16}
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


def forward_and_backward(module: Any, make_input: Callable[[], Any], half: torch.dtype | None) -> Tensor:
    with autocast(next(module.parameters()).device, half):
        output = module(make_input())
    features = (output["encoded_spconv_tensor"] if isinstance(output, dict) else output).features.float()
    features.square().mean().backward()
    return features.detach()


def layer_inputs(backbone: Any, batch: Batch) -> dict[str, tuple[SparseConvolution, SparseConvTensor]]:
    """The first layer of each shape, with its input. That keeps its tables."""
    found: dict[str, tuple[SparseConvolution, SparseConvTensor]] = {}

    def note(layer: Any, inputs: Any) -> None:
        [x] = inputs
        title = f"{type(layer).__name__} {layer.in_channels} to {layer.out_channels}, {len(x.features):,} rows"
        found.setdefault(title, (layer, x.replace_feature(x.features.detach().clone().requires_grad_())))

    hooks = [
        layer.register_forward_pre_hook(note) for layer in backbone.modules() if isinstance(layer, SparseConvolution)
    ]
    backbone(batch.copy())
    for hook in hooks:
        hook.remove()
    return found


def with_spconv(model: Any, batch: Batch) -> Any:
    """A copy of the model on spconv's own layers, if those run here and agree."""
    try:
        from benchmarks.spconv_peer import SpconvBackbone

        peer = copy.deepcopy(model)
        peer.backbone_3d = SpconvBackbone(model.backbone_3d)
        ours, theirs = (
            own.backbone_3d(batch.copy())["encoded_spconv_tensor"].dense().detach() for own in (model, peer)
        )
    except Exception as error:  # not installed, its CPU build, or not built for this GPU
        print(f"spconv is left out: {type(error).__name__}: {str(error).strip().splitlines()[0]}")
        return None
    difference = float((ours - theirs).norm() / theirs.norm())
    print(f"The backbone's output differs from spconv's by {difference:.1e} of its norm.")
    if not difference < 1e-3:
        raise SystemExit("The two disagree, so their times cannot be compared.")
    return peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_config_arguments(parser)
    arguments.add_device_argument(parser)
    parser.add_argument("--repeats", type=arguments.at_least(1), default=11)
    args = parser.parse_args()
    experiment, device = arguments.load_experiment(args), choose_device(args.device)
    settings = parse_settings(Optimization, experiment.config["OPTIMIZATION"], "OPTIMIZATION")
    samples, model = experiment.samples(training=True), experiment.build_model().to(device)
    on_host = samples.load(Request(0, range(settings.batch_size_per_gpu))).batch or {}
    batch = model.get_submodule("vfe")(batch_to_device(on_host, device))
    kind = "simulated " * samples.source.simulated
    print(f"{describe_device(device)}; {batch['batch_size']} {kind}frames with {len(batch['voxels']):,} voxels")
    peer, layers = with_spconv(model, batch), layer_inputs(model.backbone_3d, batch)

    def row(title: str, jobs: list[Job]) -> None:
        """`jobs` has pcdet's, then perhaps spconv's."""
        times = []
        for backend, job in zip(("cuda", "torch", "cuda"), (jobs[0], *jobs), strict=False):
            with use_backend(backend):
                times.append(milliseconds(job, device, args.repeats))
        others = "".join(f"{value:10.2f} ({value / times[0]:4.1f}x)" for value in times[1:])
        print(f"{title:42}{times[0]:10.2f}{others}", flush=True)

    for precision, half in PRECISIONS.items():
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        # spconv's CPU build has no half precision.
        models: list[Any] = [model, peer] if peer and (device.type == "cuda" or not half) else [model]
        if peer:
            import spconv.constants

            spconv.constants.SPCONV_ALLOW_TF32 = precision == "tf32"
        print(f"\n{precision:42}{'pcdet':>10}{'plain torch':>18}{'spconv':>18}")
        for title, (layer, x) in layers.items():
            row(title, [partial(forward_and_backward, layer, partial(copy.copy, x), half)])
        row("sparse backbone", [partial(forward_and_backward, own.backbone_3d, batch.copy, half) for own in models])
        options: dict[str, Any] = {"max_grad_norm": settings.grad_norm_clip, "amp_dtype": half, "initial_loss_scale": 1}
        steps = [GuardedStep(own, build_optimizer(own, settings), **options) for own in models]
        row("whole step", [partial(step, on_host) for step in steps])


if __name__ == "__main__":
    main()
