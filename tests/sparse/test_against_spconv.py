import pytest
import torch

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


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("SparseConvTranspose3d", [5, 6, 7], {"kernel_size": (3, 2, 3), "stride": 2, "padding": (1, 0, 1)}),
        ("SparseConvTranspose2d", [12, 9], {"kernel_size": 1, "stride": 2}),
        ("SparseConvTranspose2d", [12, 9], {"kernel_size": 1}),
        ("SparseConvTranspose1d", [70], {"kernel_size": 4, "stride": 3}),
        ("SparseConv1d", [70], {"kernel_size": 3, "stride": 2}),
        ("SubMConv1d", [70], {"kernel_size": 5}),
    ],
)
def test_the_rarer_layers(name, shape, options):
    ours = getattr(sparse, name)(4, 5, **options)
    theirs = getattr(spconv, name)(4, 5, **options)
    x = dense.random_tensor(shape, 4, 60)
    ours.load_state_dict(theirs.state_dict())
    expected = theirs(spconv.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size))
    dense.assert_close(ours(x).dense(), expected.dense())


def test_the_voxeliser():
    from spconv.pytorch.utils import PointToVoxel

    arguments = ([0.5, 0.25, 1], [0, -1, 0, 3, 1, 2], 4, 40, 3)
    points = 2 * torch.randn(2000, 4)
    ours = sparse.PointToVoxel(*arguments)
    theirs = PointToVoxel(*arguments)
    assert ours.grid_size == theirs.grid_size
    torch.testing.assert_close(ours.generate_voxel_with_id(points), theirs.generate_voxel_with_id(points))


def test_the_differences_that_the_manual_lists():
    def both(make_layer):
        indices = torch.tensor([[0, 0, 0], [0, 1, 1]], dtype=torch.int32)
        return [
            make_layer(each)(each.SparseConvTensor(-torch.ones(2, 2), indices, [4, 4], 1)) for each in (sparse, spconv)
        ]

    ours, theirs = both(lambda library: library.SparseMaxPool2d(2))
    assert (ours.features.tolist(), theirs.features.tolist()) == ([[-1, -1]], [[0, 0]])

    def down_and_up(library):
        down = library.SparseConv2d(2, 2, 1, stride=2, indice_key="down")
        return library.SparseSequential(down, library.SparseInverseConv2d(2, 2, 1, "down"))

    assert [y.spatial_shape for y in both(down_and_up)] == [[4, 4], [2, 2]]
    dilated = both(lambda library: library.SparseConvTranspose2d(2, 2, 2, dilation=3))
    assert [y.spatial_shape for y in dilated] == [[7, 7], [5, 5]]
