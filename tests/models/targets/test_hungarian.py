import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pcdet.models.targets.hungarian import assign


@given(st.integers(0, 2**31).map(np.random.default_rng), st.integers(1, 4))
def test_the_assignment_is_the_cheapest(rng, queries):
    costs = torch.tensor(rng.random((1, queries, 4)))
    used = torch.tensor(rng.random((1, 4)) < 0.7)
    [chosen] = assign(costs, used).tolist()

    def total(rows):
        return sum(costs[0, query, row] for query, row in enumerate(rows) if row >= 0)

    gt_rows = used[0].nonzero()[:, 0].tolist()
    options = itertools.permutations(gt_rows + [-1] * (queries - len(gt_rows)), queries)
    assert total(chosen) == pytest.approx(min(map(total, options)))
