"""Compiles one share of the kernels that the later parts use, by running their self-checks."""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from harness.kernel_checks import dtypes, tf32
from pcdet.ops import Operator, declared_operators
from pcdet.ops.convolution import CONVOLVE, CONVOLVE_AND_NORMALISE, WEIGHT_GRADIENT
from pcdet.ops.probe import Variant
from pcdet.sparse import SparseConvolution

Case = tuple[Operator[..., Any], Variant]


def usual_cases() -> Iterator[Case]:
    """Those of `pcdet doctor`."""
    for operator in declared_operators().values():
        if "cuda" in operator.implementations:
            yield from ((operator, variant) for variant in operator.probe.usual_variants)


def cases_of_models(device: torch.device) -> Iterator[Case]:
    """The products of every sparse layer: forward, both gradients, and inference."""
    from benchmarks.gpu_check.models import MODELS, load_experiment  # it needs all of pcdet's dependencies

    for name, dtype in itertools.product(MODELS, dtypes(device)):
        with torch.device("cpu"):
            model = load_experiment(name, Path(), device).build_model()
        for layer in model.modules():
            if isinstance(layer, SparseConvolution):
                taps = math.prod(layer.kernel_size)
                forward = (dtype, taps, layer.in_channels, layer.out_channels)
                yield CONVOLVE, forward
                yield CONVOLVE, (dtype, taps, layer.out_channels, layer.in_channels)
                yield WEIGHT_GRADIENT, forward
                yield CONVOLVE_AND_NORMALISE, (*forward, layer.bias is not None, True)


def main() -> int:
    """Returns 1 if a kernel fails its self-check."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("share", type=int, help="counted from 0")
    parser.add_argument("shares", type=int)
    parser.add_argument("--models", action="store_true", help="also the variants of the models' layers")
    args = parser.parse_args()

    cases = list(usual_cases())
    if args.models:
        cases += cases_of_models(args.device)
    share = list(dict.fromkeys(cases))[args.share :: args.shares]

    status = 0
    for operator, variant in share:
        if not operator.accepts("cuda", operator.probe.arguments(variant)):
            continue
        may_use_tf32 = args.device.type == "cuda" and operator.probe.is_matrix_product and torch.float32 in variant
        for allowed in {False, may_use_tf32}:
            with tf32(allowed):
                problem = operator.self_check("cuda", variant, args.device)
            if problem:
                print(f"{operator.name} {variant}, TF32 {allowed}: {problem}")
                status = 1
    print(f"share {args.share}: {len(share)} variants")
    return status


if __name__ == "__main__":
    raise SystemExit(main())
