"""Which backend is forced, on which thread, and for how long."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from harness.runs import PATIENCE
from pcdet.errors import ConfigError
from pcdet.ops import boxes_iou_bev, group_rows, requested_backend, use_backend
from pcdet.ops.backend import backend_name, on_the_host
from pcdet.ops.convolution import sparse_convolution
from pcdet.ops.declaration import Operator
from pcdet.ops.pooling import sparse_max_pool
from pcdet.ops.tables import Neighbours


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("PCDET_BACKEND", raising=False)


@pytest.fixture
def in_worker():
    """Calls a function on another thread, which is the same each time."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result(PATIENCE)


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("PCDET_BACKEND", "fastest")
    with pytest.raises(ConfigError, match="no backend named 'fastest'"):
        boxes_iou_bev(torch.ones(1, 7), torch.ones(1, 7))


def test_the_innermost_block_goes_before_the_variable(monkeypatch):
    monkeypatch.setenv("PCDET_BACKEND", "spconv")
    with use_backend("torch"):
        with use_backend("cpu"):
            assert requested_backend() == "cpu"
        assert requested_backend() == "torch"
    assert requested_backend() == "spconv"


def test_two_threads_whose_blocks_overlap_each_keep_theirs_and_leave_nothing_behind():
    """The first thread to enter is the first to leave, so saving and restoring one variable would get stuck."""
    turn = threading.Barrier(2, timeout=PATIENCE)

    def first():
        with use_backend("torch"):
            turn.wait()  # only this block is open
            turn.wait()  # both are
            seen = requested_backend()
        turn.wait()
        return seen

    def second():
        turn.wait()
        with use_backend("cpu"):
            turn.wait()
            turn.wait()  # only this block is open
            return requested_backend()

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(first), pool.submit(second)]
        assert [future.result() for future in futures] == ["torch", "cpu"]
        assert pool.submit(requested_backend).result() == "auto"
    assert requested_backend() == "auto"


def test_blocks_of_one_thread_may_end_out_of_order():
    """As those of two generators do."""
    blocks = [use_backend("torch"), use_backend("cpu")]
    for block in blocks:
        block.__enter__()
    blocks[0].__exit__(None, None, None)
    remaining = requested_backend()
    blocks[1].__exit__(None, None, None)
    assert remaining == "cpu"
    assert requested_backend() == "auto"


def test_a_worker_follows_the_main_threads_block_only_while_that_is_open(in_worker):
    with use_backend("torch"):
        assert in_worker(requested_backend) == "torch"
    assert in_worker(requested_backend) == "auto"
    with use_backend("cpu"):
        assert in_worker(requested_backend) == "cpu"


def test_a_workers_block_is_its_own(in_worker):
    block = use_backend("torch")
    in_worker(block.__enter__)
    assert requested_backend() == "auto"
    with use_backend("cpu"):
        assert in_worker(requested_backend) == "torch"
    in_worker(block.__exit__, None, None, None)


def test_work_on_the_host_leaves_the_gpu_to_other_threads(in_worker, monkeypatch):
    monkeypatch.setenv("PCDET_BACKEND", "cuda")
    assert backend_name(torch.device("cpu")) == "cuda"  # under the interpreter
    with on_the_host():
        assert backend_name(torch.device("cpu")) == "cpu"
        assert in_worker(backend_name, torch.device("cuda")) == "cuda"


def test_backward_on_another_thread_and_after_the_block_has_the_backend_of_forward(in_worker):
    features = torch.randn(3, 2, requires_grad=True)
    weight = torch.randn(2, 2, 2, requires_grad=True)
    table = torch.tensor([[0, 1], [2, -1], [1, 0]], dtype=torch.int32)
    with use_backend("torch"):
        convolved = sparse_convolution(features, weight, Neighbours(table, 3))
        loss = group_rows(sparse_max_pool(convolved, Neighbours(table, 3)), table).sum()

    with mock.patch.object(Operator, "kernel", autospec=True, side_effect=Operator.kernel) as kernel:
        in_worker(loss.backward)
    served = {(call.args[0].name, call.args[1]) for call in kernel.call_args_list}
    operators = ("sum_rows", "max_pool_gradient", "transpose_table", "convolve", "weight_gradient")
    assert served == {(name, "torch") for name in operators}
