import sys

import pytest
import torch

from harness import dense
from pcdet import sparse
from pcdet.ops import use_backend
from pcdet.ops.backend import load_backend
from pcdet.ops.probe import PROBE_ROWS

spconv = pytest.importorskip("spconv.pytorch")


@pytest.fixture
def calls(monkeypatch):
    """The rows that reach spconv's forward kernel, self-checks apart."""
    rows = []
    indice_conv = spconv.ops.indice_conv

    def counting(features, *others):
        if len(features) != PROBE_ROWS:
            rows.append(len(features))
        return indice_conv(features, *others)

    monkeypatch.setattr(spconv.ops, "indice_conv", counting)
    return rows


def results(name, features, indices):
    torch.manual_seed(1)
    model = sparse.SparseSequential(
        sparse.SubMConv3d(5, 16, 3),
        sparse.SparseConv3d(16, 7, (3, 2, 3), 2, 1, indice_key="a"),
        sparse.SparseInverseConv3d(7, 3, (3, 2, 3), "a"),
    )
    with use_backend(name):
        x = features.clone().requires_grad_()
        y = model(sparse.SparseConvTensor(x, indices, [6, 7, 8], 2)).features
        return [y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("rows", "limit", "expected_calls"), [(900, 2**31, 6), (1, 2**31, 6), (0, 2**31, 0), (900, 1000, 0)]
)
def test_duplicates_no_rows_and_its_size_limit(calls, caplog, monkeypatch, threads, rows, limit, expected_calls):
    monkeypatch.setattr("pcdet.ops.convolution.SPCONV_MAX_BYTES", limit)
    inputs = torch.randn(rows, 5), torch.stack([torch.randint(size, (rows,)) for size in (2, 6, 7, 8)], 1)
    torch.set_num_threads(threads)
    try:
        for got, expected in zip(results("spconv", *inputs), results("torch", *inputs), strict=True):
            dense.assert_close(got, expected)
    finally:
        torch.set_num_threads(1)
    assert len(calls) == expected_calls
    assert caplog.text == ""


def test_it_trains_the_same_checkpoint(runner, clean_run, calls):
    result = runner.train(
        "--ckpt", clean_run.output / "ckpt" / "checkpoint_epoch_2.pth", "--set", "RUNTIME.BACKEND", "spconv"
    )
    assert "with the spconv backend" in result.output
    assert "falls back" not in result.output
    assert calls
    torch.testing.assert_close(runner.weights(), clean_run.weights(), atol=1e-4, rtol=1e-3)


def test_without_spconv_the_error_names_the_extra(runner, monkeypatch):
    load_backend.cache_clear()
    monkeypatch.setitem(sys.modules, "spconv.pytorch", None)
    monkeypatch.delitem(sys.modules, "pcdet.ops.spconv_products", raising=False)
    result = runner.train("--set", "RUNTIME.BACKEND", "spconv")
    assert result.status == 1
    assert "[spconv]" in result.output
