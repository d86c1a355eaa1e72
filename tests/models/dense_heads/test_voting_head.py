"""Votes, their clusters and their refinement, against cases worked by hand and plain loops."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shapely import Point, affinity

from harness.geometry import polygon
from harness.runs import ROOT
from harness.shrunk import shrunk
from pcdet.config import load_config
from pcdet.datasets.simulated.lidar import scan
from pcdet.datasets.simulated.street import random_street
from pcdet.errors import ConfigError
from pcdet.experiment import Experiment
from pcdet.models.dense_heads.voting_losses import refinement_losses, vote_losses
from pcdet.models.layers.box_refiner import Refinement, residuals_to, scattered, with_residuals
from pcdet.models.postprocess.tta import average_over_views, from_points, mirrored, mirrored_boxes
from pcdet.models.postprocess.vote_clusters import cluster
from pcdet.models.starter import STARTER_FILE
from pcdet.models.targets import votes
from pcdet.models.weights import load_weights
from pcdet.structures.geometry import wrap_angle

QUICK_CAR = ROOT / "cfgs/kitti_models/quick_car.yaml"
STARTER = ROOT / "cfgs/simulated/starter.yaml"
CELL = torch.tensor([0.4, 0.4, 0.4])
CAR = [10.0, 0, 0, 4, 2, 1.5, 0]
seeds = st.integers(0, 2**31)


def random_boxes(seed, count):
    values = np.random.default_rng(seed).uniform([-5, -5, -1, 0.5, 0.5, 0.5, -3.1], [5, 5, 1, 5, 2, 2, 3.1], (count, 7))
    return torch.from_numpy(values)


@given(seeds)
def test_a_code_gives_its_box_back_at_any_scale(seed):
    boxes = random_boxes(seed, 20)
    positions = random_boxes(seed + 1, 20)[:, :3]
    codes = votes.encode(boxes, positions, CELL)
    decoded = votes.decode(codes, positions, CELL)
    torch.testing.assert_close(decoded[:, :6], boxes[:, :6])
    assert wrap_angle(decoded[:, 6] - boxes[:, 6]).abs().max() < 1e-6
    torch.testing.assert_close(votes.encode(boxes * torch.tensor([8] * 6 + [1]), 8 * positions, 8 * CELL), codes)


def test_doubt_about_the_front_does_not_turn_a_box():
    both_ways = torch.tensor([[*CAR[:6], 0.5], [*CAR[:6], 0.5 + math.pi]])
    mean = torch.tensor([0.51, 0.49]) @ votes.encode(both_ways, torch.zeros(3), CELL)
    torch.testing.assert_close(votes.decode(mean, torch.zeros(3), CELL), both_ways[0])


@given(seeds)
def test_a_site_goes_to_a_box_of_its_own_frame_that_it_touches(seed):
    gt_boxes = torch.cat([random_boxes(seed, 6), torch.tensor([[1], [2], [0], [1], [1], [0]])], dim=1).view(2, 3, 8)
    positions = random_boxes(seed + 1, 80)[:, :3]
    frames = torch.arange(80) % 2
    found = votes.assign(positions, frames, gt_boxes, CELL)

    for row, (x, y, z) in enumerate(positions.tolist()):
        at_its_height = [box for box in gt_boxes[frames[row], :2].tolist() if abs(z - box[2]) <= box[5] / 2 + 0.2]
        touched = [box[:7] for box in at_its_height if polygon(box[:7]).buffer(0.28, join_style=2).covers(Point(x, y))]
        assert found.is_on_object[row] == bool(touched)
        if touched:
            assert found.gt_boxes[row].tolist() in touched
            assert found.siblings[row] == ((found.gt_boxes == found.gt_boxes[row]).all(1) & found.is_on_object).sum()


def test_the_losses_of_votes_worked_by_hand():
    gt_boxes = torch.tensor([[[*CAR[:6], math.pi / 2, 1], [math.nan] * 7 + [1]]])
    positions = torch.tensor([[10.0, 0, 0]] * 4 + [[30, 0, 0]])
    codes = votes.encode(gt_boxes[0, :1, :7].expand(5, -1), positions, CELL)
    codes[:, 0] += 1  # 0.4 m along x, which is a fifth of this car's width
    losses = vote_losses(votes.Votes(torch.zeros(5).long(), positions, CELL, codes, *torch.zeros(2, 5)), gt_boxes)

    weight = 4 / math.sqrt(16 * 4)
    assert losses["vote_loss"] == pytest.approx(weight * 4 * (0.2 - 0.01), rel=1e-4)
    assert losses["object_loss"] == pytest.approx((weight + 1 / 16) * math.log(2))
    assert losses["iou_loss"] == pytest.approx(2 * weight * math.log(2))


def test_only_boxes_on_objects_learn_a_correction_and_all_but_padding_a_score():
    boxes = torch.tensor([[[10.4, *CAR[1:6], math.pi], [30, *CAR[1:]], CAR]])
    undecided = Refinement(torch.zeros(1, 3, 7), torch.zeros(1, 3), torch.full((1, 3), 2.0), torch.zeros(1, 3, 2))
    losses = refinement_losses(undecided, boxes, torch.tensor([[True, True, False]]), torch.tensor([[[*CAR, 2]]]))
    assert losses["box_loss"] == pytest.approx(4 * (0.1 - 0.01), rel=1e-4)
    assert losses["flip_loss"] == pytest.approx(0.3 * math.log(1 + math.exp(-2)))
    assert losses["class_loss"] == pytest.approx(0.7 * math.log(2))
    assert losses["score_loss"] == pytest.approx(1.5 * 2 * math.log(2))


@given(seeds)
def test_residuals_lead_to_their_target(seed):
    boxes, targets = random_boxes(seed, 20).view(2, 10, 7)
    reached = with_residuals(boxes, residuals_to(targets, boxes))
    torch.testing.assert_close(reached[:, :6], targets[:, :6])
    assert (reached[:, 6] - targets[:, 6]).sin().abs().max() < 1e-9


def test_votes_are_averaged_by_object_and_frame():
    xs = [10, 10.1, 10.5, 20, 10.2, 10.3]
    boxes = torch.tensor([[x, *CAR[1:]] for x in xs])
    scores = torch.tensor([0.5, 1, 0.5, 0.6, 0.9, 0.9])
    may_vote = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 0]]).bool()
    clusters = cluster(boxes, scores, may_vote, CELL, most=3, shuffled=False)

    assert clusters.is_cluster.tolist() == [[True, True, False], [True, False, False]]
    means = clusters.mean(boxes)[clusters.is_cluster]
    assert means[:, 0].tolist() == pytest.approx([(10 + 16 * 10.1 + 10.5) / 18, 20, 10.2])
    assert clusters.support[clusters.is_cluster].tolist() == pytest.approx([2, 0.6, 0.9])


@given(seeds, st.sampled_from([(1, -1), (-1, 1)]))
def test_a_mirrored_box_covers_the_mirrored_ground_and_faces_the_mirrored_way(seed, signs):
    box = random_boxes(seed, 1)[0]
    image = mirrored_boxes(box, signs).tolist()
    expected = affinity.scale(polygon(box.tolist()), *signs, origin=(0, 0))
    assert polygon(image).hausdorff_distance(expected) < 1e-6
    front = np.multiply(signs, [math.cos(box[6]), math.sin(box[6])])
    assert [math.cos(image[6]), math.sin(image[6])] == pytest.approx(front)


def test_views_are_averaged_by_object_as_worked_by_hand():
    far = [20, *CAR[1:]]
    facing_back = [10.4, 0, 0, 4.4, 2, 1.5, math.pi + 0.2]
    first = torch.tensor([[CAR, far, CAR]]), torch.tensor([[[0.6], [0.8], [0]]])
    second = torch.tensor([[far, facing_back, [22, *CAR[1:]]]]), torch.tensor([[[0], [0.2], [0.9]]])
    boxes, scores = average_over_views([first, second])
    torch.testing.assert_close(boxes[0, :2], torch.tensor([[10.1, 0, 0, 4.1, 2, 1.5, 0.05], far]))
    assert scores.flatten().tolist() == pytest.approx([0.4, 0.4, 0])


def test_with_flip_testing_a_mirrored_scan_gives_the_mirrored_boxes():
    model = Experiment(load_config(STARTER, [("MODEL.DENSE_HEAD.TEST_FLIPS", "[y]")]), STARTER).build_model().eval()
    load_weights(model, STARTER_FILE)
    rng = np.random.default_rng(3)
    points = torch.from_numpy(scan(random_street(rng), rng)[0][:, :3]) + torch.tensor([0, 0, 1.7])
    batch = from_points(torch.nn.functional.pad(points, (1, 0)), 1, model.layout)
    with torch.no_grad():
        [found], [in_mirror] = (model(each)[0] for each in (batch, mirrored(batch, (-1, 1), model.layout)))
    assert found["pred_scores"][2] > 0.5
    torch.testing.assert_close(in_mirror["pred_scores"][:3], found["pred_scores"][:3])
    expected = mirrored_boxes(found["pred_boxes"][:3], (-1, 1))
    torch.testing.assert_close(in_mirror["pred_boxes"][:3, :6], expected[:, :6])
    assert (in_mirror["pred_boxes"][:3, 6] - expected[:, 6]).sin().abs().max() < 1e-5


def test_the_refiners_points_do_not_depend_on_the_voxels_order():
    coords = torch.cartesian_prod(*map(torch.arange, (2, 4, 10, 10)))
    shuffled = coords[torch.randperm(len(coords))]
    first, second = (scattered(rows[:, 1:].float(), rows, 2) for rows in (coords, shuffled))
    assert torch.equal(first.xyz, second.xyz)
    assert first.starts.tolist() == [0, 400, 800]
    torch.testing.assert_close(first.xyz[:96].mean(0), torch.tensor([1.5, 4.5, 4.5]), atol=0.5, rtol=0)


def test_the_weights_fit_any_range_and_further_features_change_nothing_at_first():
    model, make_batch = shrunk(QUICK_CAR)
    Experiment(load_config(QUICK_CAR), QUICK_CAR).build_model().load_state_dict(model.state_dict())
    batch = make_batch((300, 2))
    brighter = batch | {"voxels": batch["voxels"] * torch.tensor([1, 1, 1, 200])}
    with torch.no_grad():
        found, found_again = (model.eval().candidates_of(each) for each in (batch, brighter))
    assert found.logits.isfinite().any()
    torch.testing.assert_close(found, found_again)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("MODEL.BACKBONE_3D", "{NAME: VoxelBackBone8x}", "pyramid_features"),
        ("MODEL.BACKBONE_3D", "{NAME: VoxelResBackBone8xVoxelNeXt}", "pyramid_features"),
        ("MODEL.VFE", "{NAME: PillarVFE, NUM_FILTERS: [8]}", "MeanVFE"),
        ("MODEL.BACKBONE_3D.NUM_FILTERS", "[8, 8]", "one entry for each level"),
        ("MODEL.DENSE_HEAD.TEST_FLIPS", "[x, y]", "has y, and the range is not symmetric in x"),
    ],
)
def test_parts_that_do_not_fit_are_refused(key, value, message):
    with pytest.raises(ConfigError, match=message):
        Experiment(load_config(QUICK_CAR, [(key, value)]), QUICK_CAR).build_model()
