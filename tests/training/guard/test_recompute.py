"""Recomputation on models that know nothing of it. `test_step.py` has it within the guarded step."""

import copy

import pytest
import torch
from torch import nn

from harness.runs import same_tensors
from pcdet.models.layers.deduplicated_map import DeduplicatedMap, DeduplicatedSequential, as_tensor
from pcdet.training.guard.recompute import recomputing

CPU = torch.device("cpu")


class Scaled(nn.Sequential):
    """A stage with an argument and an attribute of its own."""

    calls = 0

    def forward(self, x, *, scale):
        self.calls += 1
        return super().forward(x * scale)


def layers():
    return nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.5), nn.Linear(4, 4)


class Inquisitive(nn.Module):
    """Does with its stages all that a wrapper around them would not stand."""

    def __init__(self):
        super().__init__()
        shared = nn.Sequential(*layers())
        self.stages = nn.ModuleList([Scaled(*layers()), shared, shared])
        self.tail = nn.Sequential(*layers())

    def forward(self, x):
        for stage in self.stages:
            x = stage(x, scale=2) if isinstance(stage, Scaled) else stage(x)
        x = self.tail[:2](x) * len(self.tail)
        return self.tail[-1](x).sum() + self.stages[0].calls


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_a_model_that_looks_at_its_stages_gets_the_same_bits():
    plain = Inquisitive()
    frugal = copy.deepcopy(plain)
    x = torch.randn(8, 4)

    torch.manual_seed(1)
    expected = plain(x)
    expected.backward()
    torch.manual_seed(1)
    with recomputing(frugal, CPU):
        loss = frugal(x)
    loss.backward()

    assert (plain.stages[0].calls, frugal.stages[0].calls) == (1, 2)
    assert torch.equal(loss, expected)
    assert same_tensors(gradients(frugal), gradients(plain))


def test_a_stages_hooks_run_once_and_know_it():
    model = Inquisitive()
    stage = model.stages[0]
    names = {stage: "first"}
    seen = []
    stage.register_forward_pre_hook(lambda module, _: seen.append(f"before {names[module]}"))
    stage.register_forward_hook(lambda module, *_: seen.append(f"after {names[module]}"))
    with recomputing(model, CPU):
        loss = model(torch.randn(8, 4))
    loss.backward()
    assert seen == ["before first", "after first"]


def test_no_module_is_changed_and_all_are_back_in_place_after_an_error():
    model = Inquisitive()

    def description(modules):
        return [(name, id(module), type(module), sorted(vars(module))) for name, module in modules]

    modules = list(model.named_modules(remove_duplicate=False))
    before = description(modules)
    keys = list(model.state_dict())

    def fail_in_forward():
        with recomputing(model, CPU):
            assert description(modules) == before
            assert list(model.state_dict()) == keys
            model.stages[1](torch.randn(8, 5))

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fail_in_forward()
    assert description(model.named_modules(remove_duplicate=False)) == before


def test_the_cpus_shortcut_is_still_taken():
    stage = DeduplicatedSequential(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    plain = nn.ModuleList([stage])
    frugal = copy.deepcopy(plain)
    x = torch.zeros(1, 2, 16, 16)
    x[0, :, 5, 7] = torch.randn(2)

    as_tensor(plain[0](DeduplicatedMap.of(x))).square().sum().backward()
    with recomputing(frugal, CPU):
        output = frugal[0](DeduplicatedMap.of(x))
    as_tensor(output).square().sum().backward()

    assert isinstance(output, DeduplicatedMap)
    assert same_tensors(gradients(frugal), gradients(plain))
