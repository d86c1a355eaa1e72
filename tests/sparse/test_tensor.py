import pytest
import torch

from harness import dense
from pcdet import sparse

INDICES = torch.tensor([[0, 1, 2, 3], [1, 0, 0, 0]], dtype=torch.int32)


def test_dense_and_back():
    x = dense.random_tensor([3, 4, 5], 2, 17)
    assert torch.equal(x.dense(), dense.scatter(x.features, x))
    assert torch.equal(sparse.SparseConvTensor.from_dense(x.dense(channels_first=False)).dense(), x.dense())


def test_row_counts_that_differ_are_refused_with_both():
    with pytest.raises(sparse.SparseTensorError, match="3 rows of features, but 2 rows of coordinates"):
        sparse.SparseConvTensor(torch.ones(3, 4), INDICES, [4, 4, 4], 2)
    with pytest.raises(sparse.SparseTensorError, match="1 rows of features, but 2"):
        sparse.SparseConvTensor(torch.ones(2, 4), INDICES, [4, 4, 4], 2).replace_feature(torch.ones(1, 4)).dense()


@pytest.mark.parametrize(
    ("indices", "shape", "batch_size"), [(INDICES, [4, 4, 3], 2), (INDICES, [4, 4, 4], 1), (-INDICES, [4, 4, 4], 2)]
)
def test_coordinates_outside_the_grid_are_refused(indices, shape, batch_size):
    with pytest.raises(sparse.SparseTensorError, match="outside the grid"):
        sparse.SparseConvTensor(torch.ones(2, 4), indices, shape, batch_size)


def test_keys_beyond_32_bits():
    indices = torch.tensor([[1, 999, 99_999, 99_998], [1, 999, 99_999, 99_999], [0, 999, 99_999, 99_999]])
    layer = sparse.SubMConv3d(1, 1, 3, bias=False)
    torch.nn.init.ones_(layer.weight)
    x = sparse.SparseConvTensor(torch.tensor([[1.0], [2.0], [4.0]]), indices, [1000, 100_000, 100_000], 2)
    assert layer(x).features.flatten().tolist() == [3, 3, 4]
