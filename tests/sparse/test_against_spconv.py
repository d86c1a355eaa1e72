import pytest

from harness import dense
from pcdet import sparse

spconv = pytest.importorskip("spconv.pytorch")


def model(library):
    return library.SparseSequential(
        library.SubMConv3d(4, 6, 3, indice_key="first"),
        library.SubMConv3d(6, 5, 1),
        library.SparseConv3d(5, 8, (3, 2, 3), stride=2, padding=(0, 1, 1), indice_key="down"),
        library.SparseInverseConv3d(8, 3, (3, 2, 3), indice_key="down"),
    )


def test_one_state_dict_gives_one_result():
    ours = model(sparse)
    theirs = model(spconv)
    x = dense.random_tensor([9, 10, 11], 4, 400)
    ours.load_state_dict(theirs.state_dict())
    expected = theirs(spconv.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size))
    dense.assert_close(ours(x).dense(), expected.dense())
