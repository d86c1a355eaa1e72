"""Joins a process group of one rank, and sends it the tensors and objects that training would.

pcdet leaves out the collectives of a process that is alone, so here they are forced. A sum over one rank must change
nothing.
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.gpu_check.workbench import expect
from harness.kernel_checks import tf32
from harness.runs import tiny_batch, tiny_experiment
from pcdet.models.memory_format import place_model
from pcdet.ops import use_backend
from pcdet.runtime.devices import choose_device
from pcdet.runtime.ranks import Placement, Ranks
from pcdet.training import GuardedStep
from pcdet.training.sync_norm import synchronise_batch_norm


def check_collectives(data: Path, device: torch.device) -> None:
    """A step with synchronised BatchNorm has collectives in forward and in backward, after a broadcast of the model."""
    model = place_model(tiny_experiment(data).build_model(), device)
    synchronised = copy.deepcopy(model)
    synchronise_batch_norm(synchronised)
    batch = tiny_batch(data)
    results = [GuardedStep(each, torch.optim.SGD(each.parameters()))(batch) for each in (model, synchronised)]
    expect(all(result.committed for result in results), "a step was not committed")
    torch.testing.assert_close(results[1].losses, results[0].losses, rtol=1e-3, atol=0)

    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])
    summed = gradients.clone()
    Ranks().all_reduce(summed)
    expect(torch.equal(summed, gradients), "the sum over one rank changed the gradients")
    expect(Ranks().gather({"frames": ["007"]}) == [{"frames": ["007"]}], "an object came back changed")


def main() -> None:
    """Raises unless every collective works."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", type=choose_device)
    parser.add_argument("data", type=Path, help="a folder in KITTI's layout")
    parser.add_argument("rendezvous", type=Path, help="a file that does not exist yet")
    args = parser.parse_args()
    names = set()

    def run_collective(_: Ranks, collective: Callable[..., object], *arguments: object) -> None:
        names.add(collective.__name__)
        collective(*arguments)

    Placement(address=args.rendezvous.resolve().as_uri())._init_process_group(args.device)
    # Plain torch, so that no time goes into kernels that other parts check.
    with mock.patch.object(Ranks, "_run_collective", run_collective), use_backend("torch"), tf32(False):
        check_collectives(args.data, args.device)
    print(f"{dist.get_backend()} ran {', '.join(sorted(names))}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
