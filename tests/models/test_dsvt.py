"""DSVT against a plain version, which loops over windows and sets and calls torch's own attention layer."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pcdet.config.settings import parse_settings
from pcdet.errors import ConfigError
from pcdet.models import Layout
from pcdet.models.backbones_3d.dsvt_backbone import DSVT
from pcdet.models.map_to_bev.pillar_scatter import PointPillarScatter3d
from pcdet.ops import VoxelGrid

LAYOUT = Layout(("A",), VoxelGrid((0, 0, 0, 10, 6, 6), (1, 1, 1)), channels=8)
WINDOWS = {
    "downsample_stride": [[2, 2, 3], [1, 1, 2]],
    "window_shape": [[3, 2, 3], [2, 3, 2], [3, 3, 1]],
    "hybrid_factor": [2, 1, 1],
    "shifts_list": [[[0, 1, 0], [2, 1, 1]]] * 3,
}
KEYS = {"set_info": [[4, 1], [3, 2], [5, 1]], "d_model": [8] * 3, "nhead": [2] * 3, "dim_feedforward": [6] * 3}


def make(windows=None, **keys):
    block = {"INPUT_LAYER": WINDOWS | (windows or {}), **KEYS, **keys}
    return DSVT(parse_settings(DSVT.Settings, block, ""), LAYOUT).double()


def tile(cells, window, shift, grid):
    """Each voxel's window, and its place in it."""
    shifted = cells[:, 1:] + [*shift[:2], shift[2] * (window[2] != grid[2])]
    return np.column_stack([cells[:, 0], shifted // window]), shifted % window


def plain_layer(layer, x, embedding, windows, inner, size):
    members = defaultdict(list)
    for row in sorted(range(len(x)), key=lambda row: inner[row].tolist()):
        members[tuple(windows[row])].append(row)
    mixed = {}
    for rows in members.values():
        count = math.ceil(len(rows) / size)
        for number in range(count):
            own = list(dict.fromkeys(rows[(number * size + t) * len(rows) // (count * size)] for t in range(size)))
            placed = (x + embedding)[own]
            mixed = dict(zip(own, layer.win_attn.self_attn(placed, placed, x[own])[0], strict=True)) | mixed
    parts = layer.win_attn
    u = parts.norm1(x + torch.stack([mixed[row] for row in range(len(x))]))
    return layer.norm(parts.norm2(u + parts.linear2(torch.nn.functional.gelu(parts.linear1(u)))) + x)


def plain_reduction(layer, kind, x, cells, stride):
    slots = defaultdict(lambda: x.new_zeros(*stride, 8))
    for features, (frame, *cell) in zip(x, cells, strict=True):
        slots[(frame, *(np.array(cell) // stride))][tuple(np.array(cell) % stride)] = features
    merged = []
    for own in (values.flatten(0, 2) for values in slots.values()):
        best = own.amax(0, keepdim=True)
        if kind == "attention":
            best = layer.norm(best + layer.self_attn(best, own + layer.pos_embedding, own)[0])
        merged.append(layer.norm(layer.linear1(own.flatten())) if kind == "linear" else best[0])
    return torch.stack(merged), np.array(list(slots))


def plain_dsvt(model, x, cells):
    block_number = 0
    for stage, grid in enumerate([(10, 6, 6), (5, 3, 2), (5, 3, 1)]):
        sizes = [np.array(WINDOWS["window_shape"][stage]) * factor for factor in (1, [2, 1, 1])]
        tilings = [tile(cells, *own, grid) for own in zip(sizes, WINDOWS["shifts_list"][stage], strict=True)]
        for index, block in enumerate(getattr(model, f"stage_{stage}")):
            windows, inner = tilings[block_number % 2]
            y = x
            for number, axes in enumerate([[1, 0, 2], [0, 1, 2]]):
                places = tilings[number][1] - sizes[number] / 2
                if model.settings.input_layer.normalize_pos:
                    places = places * 2 * 3.1415 / sizes[number]
                embed = model.input_layer.posembed_layers[stage][index][number]
                embedding = embed(torch.from_numpy(places[:, : 2 + (grid[2] > 1)]))
                size = KEYS["set_info"][stage][0]
                y = plain_layer(block.encoder_list[number], y, embedding, windows, inner[:, axes], size)
            x = getattr(model, f"residual_norm_stage_{stage}")[index](y + x)
            block_number += 1
        if stage < 2:
            layer = getattr(model, f"stage_{stage}_reduction")
            x, cells = plain_reduction(
                layer, model.settings.reduction_type, x, cells, WINDOWS["downsample_stride"][stage]
            )
    return x, cells


def voxels(seed, count):
    """Their features, and their frame, x, y and z."""
    rng = np.random.default_rng(seed)
    cells = np.column_stack(np.unravel_index(rng.choice(720, count, replace=False), (2, 10, 6, 6)))
    return torch.from_numpy(rng.normal(size=(count, 8))), cells


def as_batch(x, cells):
    return {"batch_size": 2, "voxel_features": x, "voxel_coords": torch.from_numpy(cells[:, [0, 3, 2, 1]]).int()}


@pytest.mark.parametrize("reduction", ["attention", "maxpool", "linear"])
@settings(max_examples=4)
@given(st.integers(0, 999), st.integers(1, 150), st.booleans())
def test_it_equals_the_plain_version(reduction, seed, count, normalised):
    model = make({"normalize_pos": normalised}, reduction_type=reduction).eval()
    x, cells = voxels(seed, count)
    expected, last_cells = plain_dsvt(model, x, cells)

    scatter = PointPillarScatter3d(PointPillarScatter3d.Settings(), model.layout)
    expected_map = x.new_zeros(2, 8, 3, 5)
    expected_map[last_cells[:, 0], :, last_cells[:, 2], last_cells[:, 1]] = expected
    torch.testing.assert_close(scatter(model(as_batch(x, cells)))["spatial_features"], expected_map)


def test_running_the_blocks_again_in_backward_gives_the_same_gradients():
    kept, recomputed = make(), make(USE_CHECKPOINT=True)
    recomputed.load_state_dict(kept.state_dict())
    for model in (kept, recomputed):
        model(as_batch(*voxels(0, 90)))["voxel_features"][:, 0].sum().backward()
    torch.testing.assert_close(*([parameter.grad for parameter in own.parameters()] for own in (kept, recomputed)))
    torch.testing.assert_close(kept.state_dict(), recomputed.state_dict())


@pytest.mark.parametrize("channels_last", [False, True])
def test_slices_along_z_become_channels_with_z_fastest(channels_last):
    x, cells = voxels(0, 40)
    scatter = PointPillarScatter3d(PointPillarScatter3d.Settings(), LAYOUT)
    scatter.channels_last = channels_last
    found = scatter(as_batch(x, cells) | {"pillar_features": x})["spatial_features"]
    assert (found.shape, found.count_nonzero()) == ((2, 48, 6, 10), x.numel())
    for features, (frame, cell_x, cell_y, cell_z) in zip(x, cells, strict=True):
        assert torch.equal(found[frame, cell_z::6, cell_y, cell_x], features)


@pytest.mark.parametrize(
    ("windows", "keys", "message"),
    [
        ({"sparse_shape": [10, 6, 1]}, {}, "is 1 high, but the grid 6"),
        ({"downsample_stride": [[1, 1, 2]]}, {}, "one fewer"),
        ({"set_info": [[4, 1]] * 3}, {}, "another d_model or set_info"),
        ({}, {"d_model": [16] * 3}, "the VFE gives 8"),
        ({}, {"d_model": [8, 8, 16]}, "only with reduction_type: linear"),
        ({}, {"nhead": [3] * 3}, "multiple of its nhead"),
    ],
)
def test_mistakes(windows, keys, message):
    with pytest.raises(ConfigError, match=message):
        make(windows, **keys)
