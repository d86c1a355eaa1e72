"""The parts of BEVFusion and MSMDFusion, each against a plain computation."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.runs import BEVFUSION, MSMDFUSION, ROOT, same_tensors, tiny_experiment
from harness.shrunk import made_up_cameras, shrunk
from pcdet.errors import ConfigError
from pcdet.io.checkpoints import read_checkpoint
from pcdet.io.msmdfusion_checkpoint import our_name
from pcdet.models.fusion.camera_voxels import voxelize_with_gradient
from pcdet.models.fusion.frustum import Axis, frustum_cells, make_frustum
from pcdet.models.fusion.partners import PartnerSearch, find_partners
from pcdet.models.fusion.projection import nearest_depths
from pcdet.models.postprocess.tta import mirrored
from pcdet.ops import VoxelGrid, use_backend, voxelize
from pcdet.ops.splatting import splat

CAMERAS = made_up_cameras(np.random.default_rng(0), ["car"])
PROJECTIONS = torch.tensor(np.array([[camera.image_from_lidar for camera in CAMERAS]] * 2))
PROJECTIONS[1, 0] = 0  # a missing camera
SHIPPED_MSMDFUSION = ROOT / "cfgs/nuscenes_models/msmdfusion.yaml"


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@given(pixels=st.integers(0, 30), depths=st.integers(1, 5), seed=st.integers(0, 99))
def test_splatting_equals_the_sum_of_the_frustums_product(backend, pixels, depths, seed):
    torch.manual_seed(seed)
    inputs = [torch.randn(pixels, width, dtype=torch.float64, requires_grad=True) for width in (3, depths)]
    cells, cotangent = torch.randint(-1, 6, (pixels, depths)), torch.randn(6, 3, dtype=torch.float64)
    expected = torch.einsum("pc,pd,pdk->kc", *inputs, (cells[..., None] == torch.arange(6)).double())
    with use_backend(backend):
        sums = splat(*inputs, cells.int(), 6)
    torch.testing.assert_close(sums, expected)
    torch.testing.assert_close(*(torch.autograd.grad(own, inputs, cotangent) for own in (sums, expected)))


def test_a_depth_image_has_each_pixels_nearest_point():
    points = torch.cat([torch.arange(2.0).repeat_interleave(900)[:, None], 4 * torch.randn(1800, 3)], dim=1).double()
    expected = np.full((2, 2, 54, 96), np.inf)
    for frame, *xyz in points.tolist():
        for camera, matrix in enumerate(PROJECTIONS[int(frame)].numpy()):
            u, v, depth = matrix @ [*xyz, 1]
            if depth > 0 and 0 <= u / depth < 96 and 0 <= v / depth < 54:
                pixel = int(frame), camera, int(v / depth), int(u / depth)
                expected[pixel] = min(expected[pixel], depth)
    np.testing.assert_allclose(
        nearest_depths(points, PROJECTIONS, (54, 96)).view(2, 2, 54, 96), np.nan_to_num(expected, posinf=0)
    )


def test_a_frustums_points_fall_in_their_truncated_cells_and_a_missing_camera_has_none():
    axes = Axis(-3.01, 2.99, 0.5), Axis(-2.01, 1.99, 0.4), Axis(-1.01, 0.99, 1)
    frustum = make_frustum((54, 96), (4, 5), Axis(1, 10, 1))
    cells = frustum_cells(frustum.double(), PROJECTIONS, axes).permute(0, 1, 4, 2, 3).flatten(2)
    assert (cells[1, 0] == -1).all()
    for frame, number in [(0, 0), (0, 1), (1, 1)]:
        xyz = CAMERAS[number].unproject(frustum.flatten(0, 2).double().numpy())
        cell = np.trunc((xyz - [axis.low for axis in axes]) / [axis.step for axis in axes]).astype(int)
        inside = ((cell >= 0) & (cell < [12, 10, 2])).all(1)
        expected = np.full(len(cell), -1)
        expected[inside] = frame * 240 + np.ravel_multi_index(cell[inside].T, (12, 10, 2))
        assert inside.any()
        assert cells[frame, number].tolist() == expected.tolist()


@given(st.lists(st.integers(0, 60), min_size=1, max_size=3), st.integers(1, 4), st.integers(1, 20), st.integers(0, 99))
def test_camera_voxels_are_the_voxelisers_and_have_a_gradient(sizes, max_points, max_voxels, seed):
    torch.manual_seed(seed)
    grid = VoxelGrid((0, 0, 0, 4, 3, 2), (1, 1, 1))
    clouds = [torch.rand(size, 5) * 5 - 0.5 for size in sizes]
    points = torch.cat([torch.nn.functional.pad(cloud, (1, 0), value=frame) for frame, cloud in enumerate(clouds)])
    features = points[:, 1:].clone().requires_grad_()
    ours = voxelize_with_gradient(points, features, grid, (3, 3, 4), (max_points, max_voxels), len(sizes))
    for frame, cloud in enumerate(clouds):
        voxels, rows = voxelize(cloud, grid, max_points, max_voxels), ours.indices[:, 0] == frame
        assert ours.indices[rows, 1:].tolist() == voxels.coords.tolist()
        torch.testing.assert_close(ours.features[rows], voxels.points.sum(1) / voxels.counts[:, None])
    [gradient] = torch.autograd.grad(ours.features.sum(), features)
    assert gradient.sum().item() == pytest.approx(ours.features.numel())


def partners_by_a_loop(sites, lidar, search):
    def nearest(site):
        distances = [math.dist(site, other) for other in lidar]
        return distances.index(min(distances)) if distances and min(distances) < search.reach else -1

    if len(sites) <= search.centres:
        return [nearest(site) for site in sites]
    centres, partners = [sites[0]], [-1] * len(sites)
    while len(centres) < search.centres:
        centres.append(max(sites, key=lambda site: min(sum(np.subtract(site, own) ** 2) for own in centres)))
    for centre in centres:
        if nearest(centre) >= 0:
            for row in [row for row, site in enumerate(sites) if math.dist(site, centre) < search.radius][
                : search.slots
            ]:
                partners[row] = nearest(centre)
    return partners


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@given(
    sizes=st.lists(st.tuples(st.integers(0, 25), st.integers(0, 12)), min_size=1, max_size=3), seed=st.integers(0, 99)
)
def test_partners_equal_a_loop(backend, sizes, seed):
    rng, search = np.random.default_rng(seed), PartnerSearch(centres=8, reach=2.6, radius=2.5, slots=3)
    sites, lidar, expected = [], [], []
    for frame, (own, of_lidar) in enumerate(sizes):
        cells = np.transpose(np.unravel_index(rng.permutation(180), (5, 6, 6))).tolist()
        rows = partners_by_a_loop(cells[:own], cells[own : own + of_lidar], search)
        expected += [row + len(lidar) * (row >= 0) for row in rows]
        sites += [[frame, *cell] for cell in cells[:own]]
        lidar += [[frame, *cell] for cell in cells[own : own + of_lidar]]
    with use_backend(backend):
        found = find_partners(*(torch.tensor(own).view(-1, 4).long() for own in (sites, lidar)), len(sizes), search)
    assert found.tolist() == expected


def test_a_missing_camera_changes_nothing_that_the_other_gives():
    model, make_batch = shrunk(BEVFUSION)
    batch = make_batch((200, 1, "an image"))
    alone = batch | {key: batch[key][:, 1:] for key in ("camera_images", "camera_projections")}
    maps = [model.eval().first_stage(own)[0]["spatial_features_img"] for own in (batch, alone)]
    torch.testing.assert_close(*maps)


def test_a_mirrored_batch_keeps_its_points_on_their_pixels():
    model, make_batch = shrunk(MSMDFUSION)
    batch = make_batch((200, 1))
    flipped = mirrored(batch, (1, -1), model.layout)
    for key in ("points", "lifted_points"):
        depths = [nearest_depths(own[key], own["camera_projections"], (40, 72)) for own in (batch, flipped)]
        assert depths[0].any()
        torch.testing.assert_close(*depths)


def test_frozen_parts_keep_their_weights_and_statistics():
    model, make_batch = shrunk(SHIPPED_MSMDFUSION)

    def frozen():
        state = model.state_dict().items()
        return {key: own.clone() for key, own in state if key.startswith(("backbone_3d", "image_b")) and own.ndim}

    before = frozen()
    model.train()(make_batch((300, 3)))[0]["loss"].backward()
    torch.optim.AdamW(model.parameters()).step()
    assert same_tensors(before, frozen())


@pytest.mark.parametrize(
    ("config", "key", "value", "message"),
    [
        (BEVFUSION, "DATA_CONFIG__CAMERA_CONFIG", "null", "needs camera images"),
        (BEVFUSION, "MODEL__VTRANSFORM__XBOUND", "[-18, 18, 0.5]", "XBOUND is"),
        (BEVFUSION, "MODEL__VTRANSFORM__IMAGE_SIZE", "[64, 128]", "IMAGE_SIZE is"),
        (BEVFUSION, "MODEL__IMAGE_BACKBONE__OUT_INDICES", "[0, 2]", "stride 8"),
        (BEVFUSION, "MODEL__FUSER__IN_CHANNEL", "3", "IN_CHANNEL is 3"),
        (MSMDFUSION, "DATA_CONFIG__VIRTUAL_POINTS", "null", "VIRTUAL_POINTS"),
        (MSMDFUSION, "MODEL__NECK__NUM_OUTS", "2", "3 levels"),
    ],
)
def test_parts_that_do_not_fit_are_named(config, key, value, message):
    with pytest.raises(ConfigError, match=message):
        tiny_experiment("", config, **{key: value}).build_model()


def test_cameras_whose_features_nothing_reads_are_refused():
    with pytest.raises(ConfigError, match="FUSER"):
        tiny_experiment("", BEVFUSION, MODEL__FUSER="null").build_model()


def test_a_checkpoint_of_another_range_does_not_move_the_grid(caplog):
    model = tiny_experiment("", BEVFUSION).build_model()
    shifted = tiny_experiment("", BEVFUSION, DATA_CONFIG__POINT_CLOUD_RANGE="[4, -20, -3, 40, 20, 1]").build_model()
    first_cell = shifted.vtransform.bx.clone()
    shifted.load_state_dict(model.state_dict())
    assert shifted.vtransform.bx.equal(first_cell)
    assert "another vtransform.bx" in caplog.text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("pts_middle_encoder.encoder_layers.encoder_layer1.1.bn2.bias", "backbone_3d.conv1.1.bn2.bias"),
        ("pts_middle_encoder.encoder_layers.encoder_layer2.2.0.weight", "backbone_3d.conv3.0.0.weight"),
        ("pts_middle_encoder.encoder_layers.encoder_layer4.0.conv1.weight", "backbone_3d.conv4.1.conv1.weight"),
        ("img_backbone.layer4.2.conv3.weight", "image_backbone.layer4.2.conv3.weight"),
        ("img_neck.lateral_convs.3.conv.bias", "neck.lateral_convs.3.conv.bias"),
        ("score_net.0.bias", "vtransform.score_net.0.bias"),
        ("multimodal_middle_encoder.cross_gate_control.3.0.bias", "fuser.scale_4.cross_gate.0.bias"),
        ("pts_backbone.blocks.1.15.weight", "backbone_2d.blocks.1.16.weight"),
        ("pts_neck.deblocks.1.0.weight", "backbone_2d.deblocks.1.0.weight"),
        ("pts_bbox_head.decoder.0.linear1.bias", "dense_head.decoder.linear1.bias"),
        ("pts_bbox_head.prediction_heads.0.vel.0.bn.bias", "dense_head.prediction_head.vel.0.1.bias"),
        ("pts_bbox_head.prediction_heads.0.vel.1.bias", "dense_head.prediction_head.vel.1.bias"),
    ],
)
def test_the_released_names_become_ours(theirs, ours):
    assert our_name(theirs) == ours
    assert ours in shrunk(SHIPPED_MSMDFUSION)[0].state_dict()


def test_the_released_head_gives_our_sizes_and_heading(tmp_path):
    length, width, height, heading = 4.0, 2.0, 1.5, 0.3
    angle = -heading - math.pi / 2
    weights = {
        "multimodal_middle_encoder.grouped_sp_conv_blocks_2D.stage_1.0.weight": torch.zeros(1),
        "pts_bbox_head.prediction_heads.0.dim.1.bias": torch.tensor([width, length, height]),
        "pts_bbox_head.prediction_heads.0.rot.1.bias": torch.tensor([math.sin(angle), math.cos(angle)]),
    }
    torch.save({"state_dict": weights, "meta": {"epoch": 6}}, tmp_path / "a.pth")
    sizes, turn = read_checkpoint(tmp_path / "a.pth")["model_state"].values()
    assert sizes.tolist() == [length, width, height]
    assert turn.tolist() == pytest.approx([math.sin(heading), math.cos(heading)])
