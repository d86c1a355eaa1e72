"""The order of the calls to CUDA's streams, which are stand-ins. `make gpu-check` checks the real ones."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from pcdet.runtime import prefetch
from pcdet.runtime.prefetch import StagedBatch, pinned_array, to_device

DEVICE = torch.device("meta")


@pytest.fixture
def cuda(monkeypatch):
    cuda = mock.MagicMock()
    cuda.stream.return_value.__exit__.return_value = False
    monkeypatch.setattr(prefetch, "_side_stream", lambda _: cuda.side)
    monkeypatch.setattr(torch.cuda, "stream", cuda.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: cuda.main)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: cuda.keep(id(tensor), stream))
    return cuda


def staged():
    return StagedBatch(batch_size=1, points=torch.ones(3, 4), meta=[{"pose": torch.eye(4)}])


def test_the_computing_stream_waits_for_the_upload_and_only_the_first_attempt_gets_it(cuda):
    batch = staged()
    batch.start_upload(DEVICE)
    cuda.stream.assert_called_once_with(cuda.side)
    cuda.main.wait_event.assert_not_called()

    first = to_device(batch, DEVICE)
    retry = to_device(batch, DEVICE)
    cuda.main.wait_event.assert_called_once_with(cuda.side.record_event.return_value)
    cuda.keep.assert_called_once_with(id(first["points"]), cuda.main)
    assert retry["points"] is not first["points"]
    assert first["points"].device == first["meta"][0]["pose"].device == retry["points"].device == DEVICE
    assert batch["points"].device.type == "cpu"


def test_an_upload_that_fails_early_is_made_when_it_is_needed(cuda):
    batch = staged()
    with mock.patch.object(torch.Tensor, "to", side_effect=torch.OutOfMemoryError):
        batch.start_upload(DEVICE)
    assert to_device(batch, DEVICE)["points"].device == DEVICE
    cuda.main.wait_event.assert_not_called()


@pytest.mark.parametrize("can_pin", [True, False])
@pytest.mark.parametrize(("shape", "dtype"), [((3, 5), "f4"), ((0, 4), "i4"), ((2,), "U3"), ((2,), "O")])
def test_an_array_of_any_kind_is_allocated_even_without_pinned_memory(monkeypatch, can_pin, shape, dtype):
    def empty(size, dtype, pin_memory):
        if not can_pin:
            raise RuntimeError("CUDA error: out of memory")
        return torch.zeros(size, dtype=dtype)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    array = pinned_array(DEVICE, shape, np.dtype(dtype))
    assert (array.shape, array.dtype, array.flags.writeable) == (shape, dtype, True)
