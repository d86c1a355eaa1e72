"""Faults as a GPU reports them, on the simulated accelerator: python -m ... DATA FOLDER.

Renewing the device's context stands for the new process that a supervisor would start.
"""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from harness import faults
from harness.accelerator import DEVICE, HINT, context, plugged_in
from harness.kernel_checks import forget_self_checks
from harness.runs import FEW_VOXELS, Runner, pcdet
from pcdet.ops.device_health import DeviceLost
from pcdet.training import GuardedStep, RestartNeeded
from pcdet.training.diagnostics.post_mortem import Quarantine
from pcdet.training.trainer import Trainer

CUDNN = "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
CUBLAS = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"
FLAGS = *FEW_VOXELS, "--device", DEVICE, "--workers", 0, "--epochs", 1, "--batch_size", 1
faults.EFFECTS["assert"] = lambda fault: context.fail(first_seen_as=fault["first_seen_as"])


def new_process():
    context.renew()
    forget_self_checks()


def statuses(runner, *flags, **options):
    results = runner.supervise(*FLAGS, *flags, between=new_process, **options)
    return [result.status for result in results], "".join(result.output for result in results)


def check_a_bad_batch_is_set_aside_whatever_its_error_is_called(runner):
    for name, first_seen_as, backward in (("cudnn", CUDNN, False), ("cublas", CUBLAS, True)):
        runner.move_on(name)
        plan = [{"kind": "assert", "first_seen_as": first_seen_as, "frame": "000001", "backward": backward}]
        codes, output = statuses(runner, faults=plan)
        assert codes == [75, 75, 0], output
        assert runner.actions()[-2:] == [("lost_device", "restart"), ("process_death", "set_aside")]
        assert runner.incidents()[-1]["frames"] == ["000001"]
        assert first_seen_as in runner.incidents()[-1]["detail"]


def check_an_assert_in_validation(runner):
    plan = [{"kind": "assert", "first_seen_as": CUDNN, "evaluating": True, "times": 1}]
    codes, output = statuses(runner, faults=plan, validate=True)
    assert (codes, runner.actions()) == ([75, 0], [("process_death", "restart")]), output


def check_errors_that_leave_the_device_working(runner):
    plan = [
        {"kind": "error", "message": text, "step": step, "times": 1}
        for step, text in enumerate((CUDNN, f"CUDA error: out of memory{HINT}"))
    ]
    codes, output = statuses(runner, faults=plan)
    assert (codes, runner.actions()) == ([0], [("unknown", "retry"), ("out_of_memory", "retry")]), output


def check_a_kernel_that_kills_the_device_in_its_self_check_is_left_out(runner):
    def deadly(*arguments):
        context.fail("an illegal memory access was encountered", first_seen_as=CUBLAS)
        return arguments[0] + 1

    with mock.patch("ops_cuda.convolution.convolve", deadly):
        codes, output = statuses(runner, "--set", "RUNTIME.BACKEND", "cuda")
        assert codes == [75, 0], output
        assert runner.actions() == [("lost_device", "restart"), ("process_death", "fall_back")]
        assert output.count("falls back to the torch backend") == 1

    with mock.patch("ops_cuda.convolution.convolve_and_normalise", deadly):  # the kernel that inference runs
        new_process()
        flags = *FEW_VOXELS, "RUNTIME.BACKEND", "cuda", "--device", DEVICE, "--workers", 0
        arguments = runner.arguments(*flags, "--ckpt", runner.output / "ckpt" / "checkpoint_epoch_1.pth")
        assert "set PCDET_BACKEND=torch" in pcdet("test", *arguments).output
        new_process()
        with mock.patch.dict("os.environ", PCDET_BACKEND="torch"):
            assert pcdet("test", *arguments).status == 0


def check_that_after_an_unexplained_death_a_rank_asks_its_device_before_it_waits(_):
    trainer = mock.Mock(device=DEVICE, recorder=mock.Mock(quarantine=Quarantine(unexplained_steps=[7])), step=6)
    context.fail()
    Trainer._before_waiting(trainer)  # at any other step that would be a further host read
    trainer.step = 7
    with pytest.raises(DeviceLost):
        Trainer._before_waiting(trainer)
    assert trainer.recorder.heartbeat.waiting.call_count == 1


def check_a_loop_of_your_own_is_told_to_restart(_):
    model = torch.nn.Linear(1, 1).to(DEVICE)
    step = GuardedStep(model, torch.optim.SGD(model.parameters()), loss_fn=lambda model, batch: model(batch["x"]).sum())
    context.fail(first_seen_as=CUDNN)  # between two steps
    with pytest.raises(RestartNeeded, match="device-side assert"):
        step({"batch_size": 1, "x": torch.ones(1, 1)})


def main(data, folder):
    runner = Runner(Path(data), Path(folder))
    with plugged_in():
        for name, check in list(globals().items()):
            if name.startswith("check_"):
                new_process()
                runner.folder = Path(folder)
                runner.move_on(name)
                check(runner)
    print("all checks passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
