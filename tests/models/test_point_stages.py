"""How the point-based stages sample and pool, against plain loops."""

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.geometry import random_boxes
from harness.runs import ROOT
from harness.shrunk import shrunk
from pcdet.config.settings import UnknownKeyWarning, parse_settings
from pcdet.datasets import Pipeline, Scene
from pcdet.errors import ConfigError
from pcdet.models.keypoints.sectors import near_rois, sample_by_sector
from pcdet.models.keypoints.set_abstraction import VoxelSetAbstraction
from pcdet.models.layers.point_levels import FeaturePropagation, Level
from pcdet.models.layers.vector_pool import VectorPool, VectorPoolSettings
from pcdet.models.point_rows import PointRows
from pcdet.models.roi_heads.part_a2_head import points_by_cell
from pcdet.models.roi_heads.proposals import Rois, RoITargets
from pcdet.models.roi_heads.roi_head import RoIPrediction
from pcdet.models.targets.points import decode_at_points, encode_at_points

scans = given(st.integers(0, 999), st.lists(st.integers(0, 60), min_size=1, max_size=3))
few = settings(max_examples=15)


def cloud(seed, sizes, spread=3):
    rng = np.random.default_rng(seed)
    xyz = torch.from_numpy(rng.uniform(-spread, spread, (sum(sizes), 3)) * [1, 1, 0.3]).float()
    return PointRows(xyz, torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)), len(sizes)), rng


def some_rois(rng, frames, count=3):
    return torch.from_numpy(random_boxes(rng, frames * count, spread=2)).float().view(frames, count, 7)


def local_position(point, box):
    turned = complex(*(point[:2] - box[:2]).tolist()) * np.exp(-1j * box[6].item())
    return np.array([turned.real, turned.imag, point[2] - box[2]])


def rows_in(points, frame, box):
    own = (points.frames == frame).nonzero()[:, 0].tolist()
    return [row for row in own if (abs(local_position(points.xyz[row], box)) <= box[3:6].numpy() / 2).all()]


@few
@scans
def test_a_point_is_judged_by_the_roi_with_the_nearest_centre_and_never_by_padding(seed, sizes):
    points, rng = cloud(seed, sizes, spread=6)
    rois = some_rois(rng, len(sizes))
    labels = torch.from_numpy(rng.integers(0, 2, rois.shape[:2]))
    expected = []
    for xyz, frame in zip(points.xyz, points.frames, strict=True):
        reaches = [((xyz - box[:3]).norm(), box[3:6].norm() / 2) for box in rois[frame, labels[frame] > 0]]
        distance, radius = min(reaches, default=(math.inf, 0))
        expected.append(bool(distance < radius + 0.5))
    assert near_rois(points, rois, labels, 0.5).tolist() == expected


@few
@scans
def test_each_sector_gets_its_share_of_keypoints(seed, sizes):
    points, rng = cloud(seed, sizes)
    wanted = torch.from_numpy(rng.random(sum(sizes)) < rng.choice([0, 0.3, 1]))
    keypoints, used = sample_by_sector(points, wanted, sectors=4, count=10, least=1)
    found = PointRows.of_frames(keypoints).coords[used]
    for frame in range(len(sizes)):
        own = points.xyz[points.frames == frame]
        near = points.xyz[(points.frames == frame) & wanted]
        expected = []
        for quadrant in ([-1, -1], [1, -1], [1, 1], [-1, 1]):
            members = near[(near[:, :2].sign() == torch.tensor(quadrant)).all(1)]
            chosen = members[:1]
            while len(chosen) < min(len(members), math.ceil(len(members) / max(1, len(near)) * 10)):
                distances = (members[:, None] - chosen).norm(dim=2).amin(1)
                chosen = torch.cat([chosen, members[distances.argmax()][None]])
            expected += chosen.tolist()
        assert found[found[:, 0] == frame, 1:].tolist() == (expected or own[:1].tolist() or [[0, 0, 0]])


def vector_pool(kind, limit, channels=4):
    cube = {"NUM_LOCAL_VOXEL": [2, 3, 1], "MAX_NEIGHBOR_DISTANCE": 0.9, "NEIGHBOR_NSAMPLE": limit, "POST_MLPS": [3]}
    block = {"NAME": "VectorPoolAggregationModuleMSG", "LOCAL_AGGREGATION_TYPE": kind, "NUM_REDUCED_CHANNELS": 2}
    block |= {"NUM_GROUPS": 1, "GROUP_CFG_0": cube, "MSG_POST_MLPS": [5], "NUM_CHANNELS_OF_LOCAL_AGGREGATION": 2}
    return VectorPool(parse_settings(VectorPoolSettings, block, ""), channels).eval()


def plain_cells(kind, limit, xyz, features, centre):
    """`[cells, values]` for one centre."""
    reach = 1.8 if kind == "local_interpolation" else 0.9
    near = [row for row in range(len(xyz)) if (xyz[row] - centre).abs().max() <= reach]
    if kind == "voxel_random_choice":
        vectors = {}
        for row in near:
            x, y, _ = ((xyz[row] - centre + 0.9) / torch.tensor([0.9, 0.6, 1.8])).long().tolist()
            if len(vectors) != limit:
                vectors.setdefault(3 * x + y, torch.cat([xyz[row] - centre, features[row]]))
        return torch.stack([vectors.get(cell, torch.zeros(5)) for cell in range(6)])
    if not near:
        return torch.zeros(6, 11)
    vectors = []
    for x, y in itertools.product([-0.45, 0.45], [-0.6, 0, 0.6]):
        offsets = centre + torch.tensor([x, y, 0]) - xyz
        rows = sorted(near[: limit if limit > 0 else None], key=offsets.norm(dim=1).__getitem__)
        rows = (rows + rows[:1] * 2)[:3]
        weights = 1 / offsets[rows].norm(dim=1)
        vectors.append(torch.cat([weights @ features[rows] / weights.sum(), offsets[rows].flatten()]))
    return torch.stack(vectors)


@pytest.mark.parametrize("kind", ["local_interpolation", "voxel_random_choice"])
@pytest.mark.parametrize("limit", [-1, 2])
@few
@scans
def test_vector_pooling(kind, limit, seed, sizes):
    points, rng = cloud(seed, sizes)
    features = torch.from_numpy(rng.normal(size=(sum(sizes), 4))).float()
    centres = torch.from_numpy(rng.uniform(-2, 2, (len(sizes), 3, 3)) * [1, 1, 0.3]).float()
    used = torch.arange(3 * len(sizes))[::2]
    layer = vector_pool(kind, limit)

    columns = []
    for row in used:
        own = points.frames == row // 3
        reduced = features[own, :2] + features[own, 2:]
        columns.append(plain_cells(kind, limit, points.xyz[own], reduced, centres.flatten(0, 1)[row]).flatten())
    per_cell, norm, _ = layer.layer_0.separate_local_aggregation_layer
    mixed = norm(torch.conv1d(torch.stack(columns).T[None], per_cell.weight, groups=6)).relu()
    joined = torch.cat([centres.flatten(0, 1)[used].T[None], layer.layer_0.post_mlps(mixed)], dim=1)
    found = layer(points.xyz, features, points.starts, centres, used)
    torch.testing.assert_close(found, layer.msg_post_mlps(joined)[0].T, atol=1e-4, rtol=1e-4)


def test_mistakes_in_a_pooling_block_are_named_for_its_kind_alone():
    with pytest.raises(ConfigError, match="NUM_REDUCED_CHANNELS is 2, but the points there have 3"):
        vector_pool("local_interpolation", -1, channels=3)
    block = {"NUM_KEYPOINTS": 4, "NUM_OUTPUT_FEATURES": 4, "FEATURES_SOURCE": ["bev"]}
    cubes = {"SA_LAYER": {"x": {"NAME": "VectorPoolAggregationModuleMSG"}}}
    with pytest.raises(ConfigError, match=r"PFE.SA_LAYER.x.LOCAL_AGGREGATION_TYPE is missing") as raised:
        parse_settings(VoxelSetAbstraction.Settings, block | cubes, "PFE")
    assert "POOL_RADIUS" not in str(raised.value)
    balls = {"MLPS": [[4]], "POOL_RADIUS": [1], "NSAMPLE": [4], "FILTER_NEIGHBOUR_WITH_ROI": True}
    with pytest.warns(UnknownKeyWarning, match="SA_LAYER.x.FILTER_NEIGHBOUR_WITH_ROI"):
        parse_settings(VoxelSetAbstraction.Settings, block | {"SA_LAYER": {"x": balls}}, "PFE")


@few
@scans
def test_a_rois_cells_pool_their_first_points(seed, sizes):
    points, rng = cloud(seed, sizes, spread=2)
    rois = some_rois(rng, len(sizes))
    features = torch.from_numpy(rng.normal(size=(sum(sizes), 2))).float()
    members = defaultdict(list)
    for frame, number in np.ndindex(len(sizes), 3):
        box = rois[frame, number]
        for row in rows_in(points, frame, box):
            cell = (2 * local_position(points.xyz[row], box) / box[3:6].numpy() + 1).astype(int)
            members[(3 * frame + number, *cell)].append(row)

    in_cells = points_by_cell(points, rois, size=2, cap=2)
    for reduction in ("mean", "amax"):
        expected = torch.zeros(3 * len(sizes), 2, 2, 2, 2)
        for cell, rows in members.items():
            expected[cell] = getattr(features[rows[:2]], reduction)(0)
        pooled = in_cells.pool(features, reduction)
        assert len(pooled.indices) == len(members)
        torch.testing.assert_close(pooled.dense(channels_first=False), expected)


@pytest.fixture(scope="module")
def point_rcnn():
    return shrunk(ROOT / "cfgs/kitti_models/pointrcnn.yaml")[0]


@few
@scans
def test_a_roi_takes_its_first_points_again_and_again(point_rcnn, seed, sizes):
    points, rng = cloud(seed, sizes, spread=2)
    rois = some_rois(rng, len(sizes))
    features, logits = torch.randn(sum(sizes), 2), torch.randn(sum(sizes))
    batch = {
        "batch_size": len(sizes),
        "point_coords": points.coords,
        "point_features": features,
        "point_logits": logits,
    }
    pooled = point_rcnn.roi_head.pool(batch, rois).unflatten(0, rois.shape[:2])
    for frame, number in np.ndindex(len(sizes), 3):
        box = rois[frame, number]
        expected = np.zeros((12, 7))
        for slot, row in zip(range(12), itertools.cycle(rows_in(points, frame, box))):
            depth = points.xyz[row].norm() / 70 - 0.5
            expected[slot] = [*local_position(points.xyz[row], box), logits[row].sigmoid(), depth, *features[row]]
        np.testing.assert_allclose(pooled[frame, number], expected, atol=1e-5)


@few
@scans
def test_features_are_carried_back_from_the_three_nearest_points_of_the_frame(seed, sizes):
    fine, _ = cloud(seed, sizes)
    coarse, _ = cloud(seed + 1, [5] * len(sizes))
    features = torch.randn(len(coarse.xyz), 2)
    layer = FeaturePropagation([2])
    found = layer(Level(fine, torch.zeros(sum(sizes), 0)), Level(coarse, features)).features
    for xyz, frame, carried in zip(fine.xyz, fine.frames, found, strict=True):
        distances, rows = (coarse.xyz[coarse.frames == frame] - xyz).norm(dim=1).topk(3, largest=False)
        torch.testing.assert_close(carried, (1 / distances) @ features[5 * frame + rows] / (1 / distances).sum())


def test_a_point_learns_the_first_box_that_holds_it(point_rcnn):
    gt_boxes = torch.tensor([[[0, 0, 0, 4, 2, 2, math.pi / 2, 3], [0, 1, 0, 1, 6, 2, 0, 2], [0] * 8], [[0] * 8] * 3])
    xyz = torch.tensor([[0, 1.5, 0], [0, 3, 0], [1.05, 0, 0], [1.15, 0, 0], [0, 1.5, 0], [0, 0, 0]])
    labels, boxes = point_rcnn.point_head.targets(PointRows(xyz, torch.tensor([0, 0, 0, 0, 1, 1]), 2), gt_boxes)
    assert labels.tolist() == [3, 2, -1, 0, 0, 0]

    sizes = torch.tensor([[3.0, 4, 1]])
    codes = encode_at_points(boxes[:1], xyz[:1], sizes)
    torch.testing.assert_close(codes[0], torch.tensor([0, -0.3, 0, math.log(4 / 3), -math.log(2), math.log(2), 0, 1]))
    for unit in (sizes, None):
        torch.testing.assert_close(
            decode_at_points(encode_at_points(boxes[:2], xyz[:2], unit), xyz[:2], unit), boxes[:2]
        )


def test_under_cls_the_rois_between_the_thresholds_teach_no_score(point_rcnn):
    rois = Rois(torch.ones(1, 4, 7), torch.ones(1, 4, dtype=torch.int64))
    targets = RoITargets(rois, torch.tensor([[0.7, 0.5, 0.46, 0.2]]), rois.boxes)
    prediction = RoIPrediction(torch.tensor([1.0, 9, 9, 2]), torch.zeros(4, 7))
    expected = (math.log(1 + math.exp(-1)) + math.log(1 + math.exp(2))) / 2
    assert point_rcnn.roi_head.losses([prediction], targets)["rcnn_loss_cls"].item() == pytest.approx(expected)


@given(st.integers(0, 30), st.integers(0, 30), st.sampled_from([-1, 1, 20, 100]))
def test_sample_points_keeps_the_far_ones_first_and_repeats_evenly(near, far, count):
    data = {"DATASET": "KittiDataset", "DATA_PATH": "", "POINT_CLOUD_RANGE": [0, -1, -1, 99, 1, 1]}
    data["DATA_PROCESSOR"] = [{"NAME": "sample_points", "NUM_POINTS": {"train": 5, "test": count}}]
    points = np.zeros((near + far, 4), np.float32)
    points[:, 0] = [*range(near), *range(40, 40 + far)]
    scene = Scene("a", points, np.zeros((0, 7), np.float32), np.array([], str))
    x = Pipeline(data, ["Car"], training=False)(scene, np.random.default_rng(0)).points[:, 0]
    if count == -1 or not len(points):
        assert x.tolist() == points[:, 0].tolist()
        return
    values, repeats = np.unique(x, return_counts=True)
    assert (len(x), len(values), np.ptp(repeats) <= 1) == (count, min(count, len(points)), True)
    assert far >= count or (values >= 40).sum() == far
