import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.runs import PATIENCE
from pcdet.ops.cpu.threads import in_pieces


@pytest.fixture(autouse=True)
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@given(st.integers(0, 500), st.integers(1, 40))
def test_the_pieces_cover_the_work_once(count, grain):
    pieces = []
    in_pieces(lambda start, stop: pieces.append(range(start, stop)), count, grain)
    assert sorted(item for piece in pieces for item in piece) == list(range(count))
    assert all(piece.start % grain == 0 for piece in pieces)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_the_threads_work_at_once_and_their_errors_reach_the_caller(error):
    together = threading.Barrier(3, timeout=PATIENCE)
    caller = threading.get_ident()

    def fail_elsewhere(start, stop):
        if stop > start:
            together.wait()
            if threading.get_ident() != caller:
                raise error

    with pytest.raises(error):
        in_pieces(fail_elsewhere, 3, 1)
