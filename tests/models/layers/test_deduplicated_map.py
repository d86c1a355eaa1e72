import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness.dense import check_norm_blocks, used_norm
from pcdet.models import Layout
from pcdet.models.backbones_2d.bev_backbone import BaseBEVBackbone
from pcdet.models.layers.deduplicated_map import DeduplicatedMap, DeduplicatedSequential, as_tensor, concatenate
from pcdet.ops import VoxelGrid


def scattered(frames, channels, height, width, cells):
    x = torch.zeros(frames * height * width, channels)
    x[torch.randperm(len(x))[:cells]] = torch.randn(cells, channels)
    return x.view(frames, height, width, channels).movedim(-1, 1).contiguous()


def blocks(*convs):
    layers = []
    for conv in convs:
        layers += [conv, used_norm(nn.BatchNorm2d, conv.out_channels), nn.ReLU()]
    return DeduplicatedSequential(*layers)


@st.composite
def convolutions(draw):
    stride = draw(st.tuples(st.integers(1, 2), st.integers(1, 2)))
    if draw(st.integers(0, 3)) == 0:
        return lambda: nn.ConvTranspose2d(5, 5, stride, stride, bias=False)
    kernel, padding = (draw(st.tuples(st.integers(low, low + 2), st.integers(low, low + 2))) for low in (1, 0))
    return lambda: nn.Conv2d(5, 5, kernel, stride, padding, bias=False)


@given(
    st.lists(convolutions(), min_size=1, max_size=3), st.sampled_from([1, 6, 150]), st.booleans(), st.integers(0, 99)
)
def test_a_deduplicated_map_gives_what_dense_layers_give(convs, cells, training, seed):
    torch.manual_seed(seed)
    network = blocks(*(make() for make in convs)).train(training)
    x = scattered(2, 5, 23, 26, cells)
    assert isinstance(DeduplicatedMap.of(x), DeduplicatedMap)
    check_norm_blocks(network, lambda x: as_tensor(network(DeduplicatedMap.of(x))), x, counted=x != 0)


@pytest.mark.parametrize("cells", [0, 2 * 9 * 8])
def test_an_empty_or_a_full_map_stays_dense_and_has_every_gradient(cells):
    network = blocks(nn.Conv2d(5, 7, 3, padding=1, bias=False)).eval()
    x = scattered(2, 5, 9, 8, cells)
    assert DeduplicatedMap.of(x) is x
    check_norm_blocks(network, network, x)


def test_empty_space_is_computed_once():
    x = torch.zeros(3, 5, 40, 40)
    x[1, :, 20, 20] = 1
    network = blocks(*(nn.Conv2d(5, 5, 3, padding=1, bias=False) for _ in range(2)))
    assert len(network(DeduplicatedMap.of(x)).rows) == 5 * 5 + 5 * 5  # around the cell; by the distance from each edge


def test_a_nan_is_not_taken_for_empty():
    x = torch.zeros(1, 5, 12, 12)
    x[0, 2, 6, 6] = torch.nan
    output = blocks(nn.Conv2d(5, 5, 3, padding=1, bias=False)).eval()(DeduplicatedMap.of(x))
    assert output.dense().isnan().sum() == 5 * 9


@pytest.mark.parametrize("widths", [(4, 4), (4, 6)])
def test_concatenation(widths):
    maps = [scattered(2, width, 9, 8, 10) for width in widths]
    assert torch.equal(concatenate([DeduplicatedMap.of(x) for x in maps]), torch.cat(maps, dim=1))
    assert torch.equal(concatenate([DeduplicatedMap.of(maps[0]), maps[1]]), torch.cat(maps, dim=1))


CHANGES = {
    "nothing": lambda block: None,
    "a hook": lambda block: block[1].register_forward_hook(lambda _, __, output: output + 1),
    "a hook on the block": lambda block: block.register_forward_hook(lambda _, __, output: output + 1),
    "another activation": lambda block: block.__setitem__(3, nn.Tanh()),
    "another layer": lambda block: block.append(nn.Tanh()),
    "a bias": lambda block: block.__setitem__(4, nn.Conv2d(8, 8, 3, padding=1)),
    "a dilation": lambda block: block.__setitem__(4, nn.Conv2d(8, 8, 3, padding=2, dilation=2, bias=False)),
    "other padding": lambda block: setattr(block[4], "padding_mode", "reflect"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_backbone_honours_what_was_changed_in_it(change):
    layout = Layout(("Car",), VoxelGrid((0, 0, 0, 32, 24, 1), (1, 1, 1)), channels=5, scattered=True)
    sizes = {"LAYER_NUMS": [1, 1], "LAYER_STRIDES": [1, 2], "NUM_FILTERS": [8, 8]}
    settings = sizes | {"UPSAMPLE_STRIDES": [1, 2], "NUM_UPSAMPLE_FILTERS": [4, 4]}
    backbone = BaseBEVBackbone(BaseBEVBackbone.Settings.model_validate(settings), layout)
    CHANGES[change](backbone.blocks[0])
    assert backbone.blocks[0].takes_deduplicated_maps == (change == "nothing")
    x = scattered(2, 5, 24, 32, 8)
    exact = copy.deepcopy(backbone).double()
    expected = exact({"spatial_features": x.double()})["spatial_features_2d"]
    assert (backbone({"spatial_features": x})["spatial_features_2d"] - expected).norm() <= 1e-5 * expected.norm()
