import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pcdet import sparse


@given(st.integers(0, 2**31).map(np.random.default_rng), st.sampled_from(["add", "concatenate"]), st.integers(0, 9))
def test_a_union_equals_the_dense_one(rng, how, rows):
    features = [torch.tensor(rng.random((count, 2)) + 1, requires_grad=True) for count in (rows, 7)]
    parts = []
    for values in features:
        indices = torch.tensor(rng.integers(0, 2, (len(values), 4)))
        parts.append(sparse.SparseConvTensor(values, indices, (2, 3, 2), 2))
    joined = sparse.union(*parts, how=how)

    volumes = [part.dense() for part in parts]
    expected = volumes[0] + volumes[1] if how == "add" else torch.cat(volumes, dim=1)
    assert joined.indices.tolist() == expected.sum(1).nonzero().tolist()

    def with_gradients(volume):
        return volume, torch.autograd.grad((volume**2).sum(), features)

    torch.testing.assert_close(with_gradients(joined.dense()), with_gradients(expected))
