"""An operator is added from outside, through the public names of `pcdet.ops` alone."""

import sys

import pytest
import torch
from torch import Tensor

from harness.runs import pcdet
from pcdet.errors import ConfigError
from pcdet.ops import Implementation, Operator, Probe, declared_operators, use_backend

POINTS = torch.tensor([[3.0, 4.0, 12.0], [0.0, -2.0, 0.0]])
DISTANCES = [13.0, 2.0]


@pytest.fixture(autouse=True)
def forgotten_afterwards(monkeypatch):
    monkeypatch.delenv("PCDET_BACKEND", raising=False)
    monkeypatch.setattr("pcdet.ops.declaration._operators", {})


def point_distances(points: Tensor, scale: float = 1.0) -> Tensor:
    return scale * points.norm(dim=1)


PROBE = Probe(
    make=lambda inputs, dtype: (inputs.points(inputs.rows).to(dtype), 2.0),
    variant=lambda points, scale: (points.dtype,),
    usual_variants=[(torch.float32,)],
)


class Kernel:
    """Records the row count of each call. The probe has 150 rows."""

    def __init__(self, spoil=lambda result: result):
        self.spoil = spoil
        self.rows = []

    def __call__(self, points, scale):
        self.rows.append(len(points))
        return self.spoil(scale * points.square().sum(1).sqrt())


def test_each_backend_gets_its_calls_after_one_self_check_for_each_variant():
    pytest.importorskip("triton")
    on_cpu = Kernel()
    on_gpu = Kernel()
    distances = Operator(point_distances, {"cpu": Implementation(on_cpu), "cuda": Implementation(on_gpu)}, PROBE)
    assert declared_operators() == {"point_distances": distances}

    assert distances(POINTS).tolist() == DISTANCES
    assert distances(POINTS, scale=2.0).tolist() == [26.0, 4.0]
    assert on_cpu.rows == [150, 2, 2]
    distances(POINTS.double())
    assert on_cpu.rows == [150, 2, 2, 150, 2]

    with use_backend("torch"):
        assert distances(POINTS).tolist() == DISTANCES
    with use_backend("cuda"):  # the tests run under Triton's interpreter
        assert distances(POINTS).tolist() == DISTANCES
        assert distances(POINTS.double()).tolist() == DISTANCES  # no GPU kernel gets float64
    assert on_gpu.rows == [150, 2]
    assert len(on_cpu.rows) == 5


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda result: result * 1.01, "it differs from the reference by 1.0e-02 of the norm"),
        (lambda result: result * torch.nan, "it differs from the reference by nan"),
        (lambda result: result[1:], "it gave torch.float32 [149], and the reference torch.float32 [150]"),
        (lambda result: result[1000], "it failed to compile or run (IndexError"),
    ],
)
def test_a_wrong_kernel_is_left_out_with_one_warning_and_the_doctor_names_it(caplog, spoil, reason):
    kernel = Kernel(spoil)
    distances = Operator(point_distances, {"cpu": Implementation(kernel)}, PROBE)
    for _ in range(2):
        assert distances(POINTS).tolist() == DISTANCES
    assert kernel.rows == [150]
    [warning] = caplog.messages
    assert f"point_distances did not pass its self-check on cpu: {reason}" in warning
    assert "falls back to the torch backend" in warning

    doctor = pcdet("doctor", "--device", "cpu")
    assert doctor.status == 1
    assert doctor.output.splitlines()[-1].split(maxsplit=2)[:2] == ["point_distances", "torch"]
    assert reason in doctor.output


def test_a_call_that_the_kernel_does_not_accept_goes_to_the_reference(caplog):
    kernel = Kernel()
    implementation = Implementation(kernel, accepts=lambda points, scale: len(points) > 1)
    distances = Operator(point_distances, {"cpu": implementation}, PROBE)
    assert distances(POINTS[:1]).tolist() == DISTANCES[:1]
    assert distances(POINTS).tolist() == DISTANCES
    assert kernel.rows == [150, 2]
    assert not caplog.messages


def test_a_kernels_module_is_imported_at_its_first_call(tmp_path, monkeypatch):
    (tmp_path / "distance_kernels.py").write_text("""
calls = []

def point_distances(points, scale):
    calls.append(len(points))
    return scale * points.square().sum(1).sqrt()
""")
    monkeypatch.syspath_prepend(tmp_path)
    distances = Operator(point_distances, {"cpu": Implementation("distance_kernels")}, PROBE)
    with use_backend("torch"):
        distances(POINTS)
    assert "distance_kernels" not in sys.modules
    assert distances(POINTS).tolist() == DISTANCES
    assert sys.modules.pop("distance_kernels").calls == [150, 2]


def test_with_a_fake_it_is_one_node_of_an_exported_graph():
    def exported_distances(points: Tensor, scale: float) -> Tensor:
        return point_distances(points, scale)

    kernel = Kernel()
    distances = Operator(
        exported_distances,
        {"cpu": Implementation(kernel)},
        PROBE,
        fake=lambda points, scale: points.new_empty(points.shape[0]),
    )

    class Model(torch.nn.Module):
        def forward(self, points):
            return distances(points, 1.0)

    program = torch.export.export(Model(), (POINTS,))
    assert "torch.ops.pcdet.exported_distances" in program.graph_module.code
    assert program.module()(POINTS).tolist() == DISTANCES
    assert kernel.rows == [150, 2]


def test_mistakes_in_a_declaration_are_refused():
    def keyword_only(points: Tensor, *, scale: float = 1.0) -> Tensor: ...
    def with_text(points: Tensor, unit: str) -> Tensor: ...
    def with_a_list(points: Tensor) -> list[Tensor]: ...

    with pytest.raises(ConfigError, match="a kernel for 'gpu', which would never run"):
        Operator(point_distances, {"gpu": Implementation(Kernel())}, PROBE)
    with pytest.raises(ConfigError, match="keyword-only parameter scale"):
        Operator(keyword_only, {}, PROBE)
    with pytest.raises(ConfigError, match="no graph can hold, unit"):
        Operator(with_text, {}, PROBE, fake=with_text)
    with pytest.raises(ConfigError, match="how many tensors it returns"):
        Operator(with_a_list, {}, PROBE, fake=with_a_list)
    assert not declared_operators()

    Operator(point_distances, {}, PROBE)
    with pytest.raises(ConfigError, match="point_distances exists already"):
        Operator(point_distances, {}, PROBE)
