import pytest
import torch

from pcdet.runtime import settings
from pcdet.runtime.settings import RuntimeSettings


def switches():
    return torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("device", "deterministic", "expected"),
    [("cuda", False, (True, False)), ("cuda", True, (False, True)), ("cpu", True, (False, False))],
)
def test_cudnn_times_its_algorithms_unless_the_bits_must_repeat(monkeypatch, device, deterministic, expected):
    monkeypatch.setattr(settings, "check_backend", lambda _: None)
    with RuntimeSettings(DETERMINISTIC=deterministic).applied(torch.device(device)):
        assert switches() == expected
    assert switches() == (False, False)


def test_a_program_that_has_asked_torch_for_repeatable_bits_gets_them(monkeypatch):
    monkeypatch.setattr(settings, "check_backend", lambda _: None)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with RuntimeSettings().applied(torch.device("cuda")):
        assert not torch.backends.cudnn.benchmark
