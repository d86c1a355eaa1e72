"""The GPU kernels inside the trainer, under the interpreter."""

import json
import subprocess
import sys

import pytest
import torch

from harness import dense
from harness.runs import FEW_VOXELS, ROOT, pcdet, tiny_experiment
from harness.shrunk import KINDS, name_of
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.ops import declared_operators, use_backend

pytest.importorskip("triton")

import triton.language as tl

from harness.kernel_checks import forget_self_checks, kernels_only
from ops_cuda import convolution, tiles
from ops_cuda.launch import Kernel


@pytest.fixture
def untried():
    """Forgets which kernels have passed or failed, before the test and after."""
    forget_self_checks()
    yield
    forget_self_checks()


@pytest.mark.long
def test_a_step_has_the_cpu_backends_loss_and_gradients(scenes):
    experiment = tiny_experiment(scenes, DATA_CONFIG__DATA_PROCESSOR__2__MAX_NUMBER_OF_VOXELS__train=100)
    model = experiment.build_model()
    batch = experiment.samples(True).load(Request(0, [0, 1])).batch
    results = []
    for chosen in (use_backend("cpu"), kernels_only()):
        with chosen:
            loss = model(batch)[0]["loss"]
            results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    for expected, got in zip(*results, strict=True):
        dense.assert_close(got, expected, 1e-4)


@pytest.mark.parametrize("name", [pytest.param("cuda", marks=pytest.mark.long), "torch"])
def test_the_simulated_accelerator_trains_resumes_and_evaluates_within_the_budget(two_frames, tmp_path, name):
    command = [sys.executable, "-m", "tests.ops_cuda.on_the_accelerator", two_frames, tmp_path, name]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    # The first step also runs the self-checks. Then: four strided layers; the sparse tensor, the loss, the gradients.
    assert report["steps"][1:] == [{"_unique2": 4, "_to_copy": 3}]
    assert "Resuming from" in report["output"]
    assert f"with the {name} backend" in report["output"]
    assert "falls back" not in report["output"]
    if name == "cuda":
        expected = {
            "_convolve",
            "_convolve_and_normalise",
            "_weight_gradient",
            "_search",
            "_candidates",
            "_transpose",
            "_sweep",
        }
        assert expected <= report["launches"].keys()
    assert torch.load(tmp_path / "run" / "ckpt" / "best.pth")["model_state"]["global_step"].device.type == "cpu"


@pytest.mark.long
def test_sticky_errors_on_the_simulated_accelerator(two_frames, tmp_path):
    command = [sys.executable, "-m", "tests.ops_cuda.sticky_errors", two_frames, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "all checks passed" in result.stdout, result.stderr


@pytest.mark.long
@pytest.mark.parametrize("path", KINDS, ids=name_of)
def test_every_shipped_model_stays_within_the_budget_of_stalls(path):
    command = [sys.executable, "-m", "tests.ops_cuda.every_model", path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for job, (stalls, budget) in json.loads(result.stdout).items():
        assert stalls == budget, job


def test_a_wrong_kernel_and_one_that_fails_are_caught_and_training_goes_on(
    runner, two_frames, tmp_path, untried, monkeypatch
):
    def refused(*arguments, **constants):
        Kernel(does_not_compile)((1,), arguments[0])

    right = convolution.convolve
    monkeypatch.setattr(convolution, "convolve", lambda *arguments: right(*arguments) * 1.01)
    monkeypatch.setattr(convolution, "_weight_gradient", refused)
    runner.data = two_frames
    flags = (*FEW_VOXELS, "OPTIMIZATION.OPTIMIZER", "sgd", "--epochs", 2)
    monkeypatch.setenv("PCDET_BACKEND", "cuda")
    result = runner.train(*flags)
    assert (result.status, runner.incidents(), result.output.count("falls back to the torch backend")) == (0, [], 2)
    assert "convolve did not pass its self-check on cpu: it differs from the reference by 1.0e-02" in result.output
    assert "weight_gradient did not pass its self-check on cpu: it failed to compile or run" in result.output

    doctor = pcdet("doctor", "--device", "cpu")
    verdicts = doctor.output.splitlines()[-len(declared_operators()) :]
    served_by = dict(line.split()[:2] for line in verdicts)
    assert doctor.status == 1
    assert served_by["convolve"] == "torch"
    assert served_by["weight_gradient"] == "torch"
    assert served_by["voxelize"] == "cuda"

    weights = runner.weights("checkpoint_epoch_2")
    runner.output = tmp_path / "on the cpu"
    monkeypatch.delenv("PCDET_BACKEND")
    runner.train(*flags)
    torch.testing.assert_close(weights, runner.weights("checkpoint_epoch_2"), atol=1e-5, rtol=1e-4)


def does_not_compile(x):
    tl.store(x + tl.arange(0, 3), 0)  # a block's size must be a power of two


def test_without_triton_one_warning_and_plain_torch(runner, untried, monkeypatch):
    monkeypatch.setitem(sys.modules, "ops_cuda", None)
    result = runner.train("--epochs", 1, "--set", "RUNTIME.BACKEND", "cuda")
    assert (result.status, result.output.count("needs Triton")) == (0, 1)
    assert "with the torch backend" in result.output


def test_the_cuda_backend_is_refused_on_a_cpu_without_the_interpreter(runner, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    result = runner.train("--set", "RUNTIME.BACKEND", "cuda")
    assert result.status == 1
    assert "the cuda backend cannot run on cpu" in result.output


@pytest.mark.parametrize(("setting", "allowed"), [(False, False), (True, True), (None, True)])
def test_the_tf32_setting_reaches_the_kernels(setting, allowed):
    with tiny_experiment("", RUNTIME__TF32=setting).runtime.applied(torch.device("cpu")):
        assert tiles.choose(tiles.FORWARD, 64, torch.zeros(1))[1] == ("tf32" if allowed else "ieee")
        assert torch.backends.cudnn.allow_tf32 == allowed
    assert tiles.choose(tiles.FORWARD, 64, torch.zeros(1))[1] == "tf32"


def test_amds_gpus_get_neither_tf32_nor_a_limit_on_registers(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    tile, precision = tiles.choose(tiles.FORWARD, 64, torch.zeros(1))
    assert precision == "ieee"
    assert "maxnreg" not in tile.options
