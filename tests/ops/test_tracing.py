"""What `torch.export` and `torch.compile` see of a sparse layer."""

import io

import pytest
import torch
from torch.nn import functional

from pcdet.ops import use_backend
from pcdet.ops.convolution import sparse_convolution
from pcdet.ops.tables import Neighbours, neighbour_table, output_keys
from pcdet.ops.window import Window

SHAPE = (5, 6, 7)
WINDOW = Window(kernel=(3, 3, 3), stride=(2, 2, 2), padding=(1, 1, 1), dilation=(1, 1, 1))


class StridedConvolution(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(27, 4, 5))

    def forward(self, keys, features):
        out_keys = output_keys(keys, SHAPE, WINDOW)
        table = neighbour_table(keys, SHAPE, out_keys, WINDOW.output_shape(SHAPE), WINDOW)
        return out_keys, sparse_convolution(features, self.weight, Neighbours(table, keys.shape[0]))


class Product(torch.nn.Module):
    def forward(self, features, weight, table):
        return sparse_convolution(features, weight, Neighbours(table, features.shape[0]))


def sites(count):
    keys = torch.randperm(5 * 6 * 7)[:count].sort().values
    return keys, torch.randn(count, 4)


def product_operands():
    table = torch.tensor([[0, 1], [2, -1], [1, 0]], dtype=torch.int32)
    return torch.randn(3, 4, requires_grad=True), torch.randn(2, 4, 5, requires_grad=True), table


def pcdet_nodes(graph):
    return [str(node.target) for node in graph.nodes if str(node.target).startswith("pcdet.")]


@pytest.fixture(scope="module")
def exported():
    """The layer, and its program after saving and loading."""
    torch.manual_seed(0)
    layer = StridedConvolution()
    rows = torch.export.Dim("rows")
    with use_backend("auto"):
        program = torch.export.export(layer, sites(30), dynamic_shapes=({0: rows}, {0: rows}))
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return layer, torch.export.load(file)


def test_the_sites_the_table_and_the_product_are_separate_nodes(exported):
    _, program = exported
    expected = ["pcdet.output_keys.default", "pcdet.neighbour_table.default", "pcdet.convolve.default"]
    assert pcdet_nodes(program.graph) == expected


@pytest.mark.parametrize("count", [30, 3, 170])
def test_the_program_gives_the_layers_values_for_any_number_of_sites(exported, backend, count):
    layer, program = exported
    keys, features = sites(count)
    out_keys, output = program.module()(keys, features)
    expected_keys, expected = layer(keys, features)
    assert torch.equal(out_keys, expected_keys)
    assert torch.equal(output, expected)

    grid = torch.zeros(5 * 6 * 7, 4, dtype=torch.float64).index_copy(0, keys, features.double())
    weight = layer.weight.double().permute(2, 1, 0).unflatten(2, (3, 3, 3))
    dense = functional.conv3d(grid.T.reshape(1, 4, *SHAPE), weight, stride=2, padding=1)
    torch.testing.assert_close(output, dense.flatten(2)[0].T[out_keys].float())


def test_backward_through_the_program_is_refused(exported):
    _, program = exported
    _, output = program.module()(*sites(30))
    with pytest.raises(RuntimeError, match="convolve has no gradient in an exported program"):
        output.sum().backward()


def test_under_the_torch_backend_the_graph_is_plain_torch():
    operands = [tensor.detach() for tensor in product_operands()]
    with use_backend("torch"):
        program = torch.export.export(Product(), tuple(operands))
    assert not pcdet_nodes(program.graph)
    torch.testing.assert_close(program.module()(*operands), Product()(*operands))


def test_a_compiled_product_has_the_same_values_and_gradients():
    features, weight, table = product_operands()
    results = []
    for product in (Product(), torch.compile(Product(), backend="aot_eager")):
        output = product(features, weight, table)
        results.append([output, *torch.autograd.grad(output.square().sum(), [features, weight])])
    assert all(map(torch.equal, *results))
