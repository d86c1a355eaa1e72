"""What holds for every declared operator. A new one is covered as soon as it is declared."""

import importlib
import inspect
import pkgutil

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

from pcdet.checks.doctor import check_operators
from pcdet.ops import declared_operators, reference, use_backend
from pcdet.ops.probe import as_tensors

OPERATORS = declared_operators()
WITH_A_CPU_KERNEL = [name for name, operator in OPERATORS.items() if "cpu" in operator.implementations]
WITH_A_FAKE = [name for name, operator in OPERATORS.items() if operator._torch_operator]
HELPERS = {
    "nearby_pairs",
    "overlaps_too_much",
    "keys_within",
    "keys_under_taps",
    "distinct_keys",
    "in_frame",
    "squared_distances",
}  # no operators


def test_every_reference_is_declared():
    """It is not, if `pcdet.ops` does not import the module that declares it."""
    functions = set()
    for found in pkgutil.iter_modules(reference.__path__, f"{reference.__name__}."):
        for name, function in inspect.getmembers(importlib.import_module(found.name), inspect.isfunction):
            if function.__module__ == found.name and not name.startswith("_"):
                functions.add(name)
    assert functions - HELPERS == OPERATORS.keys()


@pytest.mark.parametrize(("backend", "library"), [("cpu", "numba"), ("cuda", "triton"), ("spconv", "spconv.pytorch")])
def test_every_kernel_has_the_parameters_of_its_reference(backend, library):
    pytest.importorskip(library)
    for operator in OPERATORS.values():
        if backend in operator.implementations:
            expected = inspect.signature(operator.kernel("torch")).parameters
            assert list(inspect.signature(operator.kernel(backend)).parameters) == list(expected), operator


@pytest.mark.parametrize("name", OPERATORS)
def test_the_probe_makes_the_variant_that_it_is_asked_for(name):
    """Otherwise the self-check would vouch for another kernel than the one that is about to run."""
    probe = OPERATORS[name].probe
    for variant in probe.usual_variants:
        assert probe.variant(*probe.arguments(variant)) == variant


@pytest.mark.parametrize("name", WITH_A_CPU_KERNEL)
def test_the_cpu_kernel_agrees_with_the_reference(name):
    operator = OPERATORS[name]
    for variant in operator.probe.usual_variants:
        for rows in (0, 1, 300):
            assert operator.compare("cpu", operator.probe.arguments(variant, rows), torch.device("cpu")) is None


@pytest.mark.parametrize("name", WITH_A_FAKE)
def test_a_tracer_is_told_the_true_shapes_and_types(name):
    operator = OPERATORS[name]
    arguments = operator.probe.arguments(operator.probe.usual_variants[0])
    results = as_tensors(operator._torch_operator(*arguments))
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        fakes = as_tensors(operator._torch_operator(*tree_map_only(torch.Tensor, mode.from_tensor, arguments)))
    for fake, result in zip(fakes, results, strict=True):
        assert fake.dtype == result.dtype
        for fake_size, size in zip(fake.shape, result.shape, strict=True):
            assert isinstance(fake_size, torch.SymInt) or fake_size == size


def test_the_doctor_checks_each_on_the_backend_that_serves_it():
    with use_backend("auto"):
        verdicts = list(check_operators(torch.device("cpu")))
    assert [verdict.operator for verdict in verdicts] == list(OPERATORS)
    assert all(verdict.passed and "ok" in verdict.result for verdict in verdicts)
    assert [verdict.operator for verdict in verdicts if verdict.backend == "cpu"] == WITH_A_CPU_KERNEL
