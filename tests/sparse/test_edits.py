"""Edits of a tensor's indices and grid, as models that were written for spconv make them."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch

from harness import dense
from pcdet import sparse


def fresh(x):
    return sparse.SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size)


def double_in_place(x):
    x.indices[:, 1:] *= 2


def double_through_numpy(x):
    x.indices.numpy()[:, 1:] *= 2


def double_through_data(x):
    x.indices.data[:, 1:] *= 2


def assign_and_then_edit(x):
    x.indices = x.indices.flip(0)
    x.indices[:, 2] += 3


def drop_rows(x):
    x.features = x.features[:5]
    x.indices = x.indices[:5]


def drop_an_axis(x):
    x.indices = x.indices[:, [0, 2]]
    x.spatial_shape = x.spatial_shape[1:]


def widen_in_place(x):
    x.spatial_shape[1] += 3


def add_a_frame(x):
    x.batch_size += 1


EDITS = [
    double_in_place,
    double_through_numpy,
    double_through_data,
    assign_and_then_edit,
    drop_rows,
    drop_an_axis,
    widen_in_place,
    add_a_frame,
]
COPIES = [lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


def in_a_corner():
    x = dense.random_tensor([4, 4], 2, 20)
    return sparse.SparseConvTensor(x.features.detach(), x.indices, [8, 8], 2)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect_with_fresh_tables_before_and_after_a_copy(edit, mode):
    layers = {1: sparse.SubMConv1d(2, 3, 3), 2: sparse.SubMConv2d(2, 3, 3)}
    for copy_of in COPIES:
        with mode():
            x = in_a_corner()
            before = layers[2](x).dense()  # which leaves a table
            assert torch.equal(layers[2](copy_of(x)).dense(), before)
            edited_later = copy.deepcopy(copy_of(x))
            edit(x)
            edit(edited_later)

            layer = layers[len(x.spatial_shape)]
            expected = layer(fresh(x)).dense()
            assert not torch.equal(expected, before)
            assert torch.equal(layer(copy_of(x)).dense(), expected)
            assert torch.equal(layer(edited_later).dense(), expected)


def test_an_edit_of_a_layers_output_reaches_no_other_output():
    x = in_a_corner()
    down = sparse.SparseConv2d(2, 2, 3, stride=2, padding=1)
    first = down(x)
    expected = first.indices.clone()
    first.indices[:, 1:] += 1
    first.spatial_shape[0] += 1
    first.dense()
    assert torch.equal(down(x).indices, expected)
    assert down(x).spatial_shape == [4, 4]


def test_other_rows_in_two_steps_leave_the_first_tensor_alone():
    x = in_a_corner()
    before = x.dense()
    y = x.replace_feature(torch.cat([x.features, x.features]))
    y.indices = torch.cat([x.indices, x.indices + torch.tensor([0, 4, 4])])
    assert torch.equal(y.dense(), before + before.roll((4, 4), (2, 3)))
    assert torch.equal(x.dense(), before)


@pytest.mark.parametrize("use", [sparse.SubMConv2d(2, 2, 1), sparse.ToDense(), lambda x: x + x, lambda x: x.coalesce()])
def test_a_mismatch_is_refused_at_its_first_use_with_the_line_that_made_it(use):
    x = in_a_corner()
    y, line = x.replace_feature(x.features[:5]), inspect.currentframe().f_lineno
    y = sparse.SparseSequential(torch.nn.ReLU())(y)
    with pytest.raises(sparse.SparseTensorError, match=rf"5 rows of features, but 20 .* line {line} of .*test_edits"):
        use(y)


def test_an_edit_that_leaves_the_grid_is_refused():
    x = in_a_corner()
    x.spatial_shape[0] = 2
    with pytest.raises(sparse.SparseTensorError, match="outside the grid"):
        x.dense()
