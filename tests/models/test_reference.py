"""OpenPCDet's own configs, against the values that OpenPCDet computes with them."""

import json
import runpy
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness.runs import ROOT
from pcdet.config import load_config
from pcdet.datasets import Pipeline, Scene, collate
from pcdet.models import Candidates, Detector
from pcdet.models.dense_heads import transfusion_head
from pcdet.models.dense_heads.transfusion_head import TransFusionHead
from pcdet.models.point_rows import PointRows
from pcdet.models.roi_heads.local_frame import into_frame, points_into_frame
from pcdet.models.roi_heads.proposals import Rois, match
from pcdet.models.targets.box_coder import direction_bin, encode_boxes
from pcdet.models.targets.points import encode_at_points

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")
KITTI = ["kitti_second", "kitti_pointpillar", "kitti_pillarnet"]
TWO_STAGE = ["kitti_second_iou", "kitti_voxel_rcnn_car", "kitti_pv_rcnn"]
NUSCENES = [
    "nuscenes_cbgs_dyn_pp_centerpoint",
    "nuscenes_cbgs_voxel0075_res3d_centerpoint",
    "nuscenes_cbgs_second_multihead",
    "nuscenes_cbgs_voxel0075_voxelnext",
    "nuscenes_transfusion_lidar",
]
MORE = [
    "argo2_cbgs_voxel01_voxelnext",
    "kitti_PartA2",
    "kitti_PartA2_free",
    "kitti_pointrcnn",
    "once_centerpoint",
    "waymo_dsvt_pillar",
    "waymo_hednet_1f_1x_waymo",
    "waymo_pillarnet",
    "waymo_pv_rcnn_plusplus",
    "waymo_pv_rcnn_with_centerhead_rpn",
    "waymo_safdnet_1f_1x_waymo",
    "waymo_voxel_rcnn_with_centerhead_dyn_voxel",
    "waymo_voxelnext_ioubranch_large",
]
OUR_NAMES = {
    "cfgs/hednet_models/hednet_1f_1x_waymo.yaml": "cfgs/waymo_models/hednet.yaml",
    "cfgs/safdnet_models/safdnet_1f_1x_waymo.yaml": "cfgs/waymo_models/safdnet.yaml",
}
NO_MODULES = {"roi_head.pooled", "roi_head.pooled_part", "roi_head.pooled_rpn", "pfe.before_fusion"}
STAGE_KEYS = {"map_to_bev_module": "spatial_features", "backbone_2d": "spatial_features_2d", "pfe": "point_features"}

# `test_regression.py` pins every model's numbers in the quick tests.
every_reference = pytest.mark.parametrize(
    "reference",
    [KITTI[0], *(pytest.param(name, marks=pytest.mark.long) for name in KITTI[1:] + NUSCENES + TWO_STAGE + MORE)],
    indirect=True,
)


def crc(rows):
    return zlib.crc32(np.ascontiguousarray(rows, "<i4").tobytes())


@pytest.fixture
def reference(shared, request):
    return open_reference(shared, request.param)


def open_reference(shared, name):
    folder = shared / "reference" / name
    meta = json.loads((folder / "meta.json").read_text())
    return SimpleNamespace(
        folder=folder,
        values=dict(np.load(folder / "values.npz")),
        meta=meta,
        inputs=np.load(shared / "reference" / meta["inputs"]),
        weights=runpy.run_path(str(shared / "reference" / "weights.py")),
        config=shared / "data" / "openpcdet_cfgs" / meta.get("config", ""),
    )


def run(reference, mode, config_file):
    """Returns the model, the batch, each stage's output and the result. The frames come from no data set."""
    overrides = reference.meta.get("overrides", {})
    config = load_config(config_file, [(key, str(value)) for key, value in overrides.items()])
    data = {
        key: config.DATA_CONFIG[key]
        for key in ("DATASET", "POINT_CLOUD_RANGE", "POINT_FEATURE_ENCODING")
        if key in config.DATA_CONFIG
    }
    steps = [step for step in config.DATA_CONFIG.DATA_PROCESSOR if step.NAME not in ("shuffle_points", "sample_points")]
    data |= {"DATA_PATH": "", "DATA_PROCESSOR": steps}
    pipeline, scenes = Pipeline(data, config.CLASS_NAMES, mode == "train"), []
    for frame in range(2 if mode == "train" else 1):
        boxes = reference.inputs[f"gt_boxes_{frame}"]
        names = reference.inputs["class_names"][boxes[:, -1].astype(int) - 1]
        scene = pipeline(Scene(str(frame), reference.inputs[f"points_{frame}"], boxes[:, :-1], names), None)
        if mode == "train" and "VFE" not in config.MODEL:  # in the place of `sample_points`
            scene = scene.take_points(np.arange(16384) * len(scene.points) // 16384)
        scenes.append(scene)
    batch, model = collate(scenes, config.CLASS_NAMES), Detector(config.MODEL, pipeline.layout)
    state = reference.weights["state_dict"](reference.folder)
    assert list(model.state_dict()) == list(state)
    model.load_state_dict({key: torch.from_numpy(np.asarray(value)) for key, value in state.items()})

    def keep(name, output):
        if name == "vfe":
            kind = "pillar" if "pillar_coords" in output else "voxel"
            output = SimpleNamespace(features=output[f"{kind}_features"], indices=output[f"{kind}_coords"])
        elif name.startswith("backbone_3d.") and model.settings.backbone_3d["NAME"] == "DSVT":
            output = SimpleNamespace(features=output, indices=stages["vfe"].indices)
        elif "_modules." in name:  # a level's rows, which OpenPCDet has as [frames, channels, points]
            output = output.features.unflatten(0, (output.points.batch_size, -1)).mT
        elif name in ("roi_head.xyz_up_layer", "roi_head.merge_down_layer"):
            output = output.unflatten(0, (-1, 512)).mT[..., None]
        stages[name] = output[STAGE_KEYS[name]] if name in STAGE_KEYS else output

    stages = {}
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout | torch.nn.MultiheadAttention):
            module.p = module.dropout = 0.0
    if model.settings.roi_head:
        use_stored_rois(model, reference.values, mode, stages)
    for name in {*reference.meta[f"{mode}_stages"], *["dense_head"] * bool(model.dense_head)} - NO_MODULES:
        model.get_submodule(name).register_forward_hook(lambda _, __, output, name=name: keep(name, output))
    with torch.set_grad_enabled(mode == "train"):
        return model, batch, stages, model.train(mode == "train")(batch)


def use_stored_rois(model, values, mode, stages):
    """They replace proposals and sampling. Ours, and what else the second stage saw, go into `stages`."""
    head = model.roi_head
    rois = Rois(*(torch.from_numpy(values[f"{mode}/roi/{name}"]) for name in ("rois", "labels")))
    pool, propose, decode = head.pool, head.propose, head.decode

    def kept(name, value):
        return stages.setdefault(name, value)

    def pooled(batch, boxes):
        stages["pfe.before_fusion"] = batch.get("point_features_before_fusion")
        if head.layout.keypoint_channels:
            stages["points"] = PointRows.of_batch(batch, head.layout)
        result = kept("roi_head.pooled", pool(batch, boxes))
        if isinstance(result, tuple):
            stages["roi_head.pooled_part"], stages["roi_head.pooled_rpn"] = (own.dense(False) for own in result)
        return result

    head.pool, head.propose = pooled, lambda candidates: kept("proposals", propose(candidates)) and rois
    head.targets = lambda own, gt_boxes: kept("matched", match(own, gt_boxes, head.settings.target_config))
    head.decode = lambda *own: in_stored_order(kept("refined", decode(*own)), values)


def in_stored_order(candidates, values):
    """RoIs without points all get one score. `firm` overlooks that, so such ties go to the boxes that were stored."""
    is_other = (
        torch.cdist(candidates.boxes[0].double(), torch.from_numpy(values["eval/final/boxes"]).double()).amin(1) > 0.01
    )
    order = is_other.int().argsort(stable=True)
    return Candidates(candidates.boxes[:, order], candidates.logits[:, order])


def check_second_stage(model, batch, stages, values, mode):
    if f"{mode}/keypoints" in values:
        assert np.array_equal(stages["points"].coords, values[f"{mode}/keypoints"])
    if mode == "eval":
        firm, (boxes, labels) = values["eval/roi/firm"], stages["proposals"]
        nearest = torch.cdist(torch.from_numpy(values["eval/roi/rois"][0, firm]), boxes[0]).argmin(1)
        np.testing.assert_allclose(boxes[0, nearest], values["eval/roi/rois"][0, firm], atol=2e-3, rtol=1e-3)
        assert labels[0, nearest].tolist() == values["eval/roi/labels"][0, firm].tolist()
        np.testing.assert_allclose(stages["refined"].boxes, values["eval/roi/refined"], atol=2e-3, rtol=1e-3)
        return
    (rois, _), iou, truth = stages["matched"]
    excess = values["train/roi/iou"] - iou.numpy()  # OpenPCDet counts a corner up to 1 cm outside a box as inside
    assert (excess.min() > -1e-4, np.median(excess) < 1e-5) == (True, True), (excess.min(), np.median(excess))
    assert np.array_equal(iou > model.roi_head.settings.target_config.reg_fg_thresh, values["train/roi/regress"])
    np.testing.assert_allclose(into_frame(truth, rois)[iou > 0], values["train/roi/gt_local"][iou > 0, :7], atol=1e-4)
    if "train/targets/point_label" in values:
        check_point_targets(model.point_head, stages["points"], batch["gt_boxes"], values)


def check_point_targets(head, points, gt_boxes, values):
    labels, boxes = head.targets(points, gt_boxes)
    assert np.array_equal(labels, values["train/targets/point_label"])
    rows = values.get("train/targets/point_index")
    if "train/targets/point_box" in values:
        codes = encode_at_points(boxes[rows], points.xyz[rows], head._sizes_of(labels[rows] - 1, boxes))
        np.testing.assert_allclose(codes, values["train/targets/point_box"], atol=1e-5)
    if "train/targets/point_part" in values:
        parts = points_into_frame(points.xyz[rows], boxes[rows]) / boxes[rows, 3:6] + 0.5
        np.testing.assert_allclose(parts, values["train/targets/point_part"], atol=1e-5)


def check_voxels_and_stages(reference, mode, batch, stages):
    def stored(name):
        return reference.values[f"{mode}/{name}"]

    assert batch["points"][:, 0].long().bincount().tolist() == stored("num_points").tolist()
    if "voxels" in batch:
        assert crc(batch["voxel_coords"]) == stored("voxels/ordered_crc")
        assert crc(batch["voxel_num_points"]) == stored("voxels/num_points_crc")
    check_stages(reference, mode, stages)


def check_stages(reference, mode, stages):
    def stored(name):
        return reference.values[f"{mode}/{name}"]

    for name in reference.meta[f"{mode}_stages"]:
        output = stages[name]
        if f"{mode}/{name}/coords" in reference.values:
            features, coords = output.features, output.indices.numpy()
            if coords.shape[1] < stored(f"{name}/coords").shape[1]:
                coords = np.insert(coords, 1, 0, axis=1)  # a pillar's z
            assert crc(sorted(coords.tolist())) == stored(f"{name}/coords_crc"), name
            row_of = {tuple(site): row for row, site in enumerate(coords.tolist())}
            got = features[[row_of[tuple(site)] for site in stored(f"{name}/coords").tolist()]]
        else:
            features, got = output, output.flatten()[stored(f"{name}/index")]
        expected = stored(f"{name}/values")
        assert list(features.shape) == stored(f"{name}/shape").tolist(), name
        error = np.abs(got.detach().numpy() - expected) / (np.abs(expected) + np.sqrt(np.mean(expected**2)))
        assert error.max() <= (5e-3 if mode == "train" else 1e-3), name


@pytest.mark.parametrize("ours", [False, pytest.param(True, marks=pytest.mark.long)], ids=["theirs", "ours"])
@every_reference
def test_evaluation(reference, ours):
    name = reference.meta["config"]
    config = ROOT / OUR_NAMES.get(name, name) if ours else reference.config
    (model, batch, stages, ([found], _)), values = run(reference, "eval", config), reference.values
    check_voxels_and_stages(reference, "eval", batch, stages)
    if model.settings.roi_head:
        check_second_stage(model, batch, stages, values, "eval")
    if "eval/decoded/index" in values:
        decoded = model.dense_head.decode(stages["dense_head"]).boxes[:, stored_order(model.dense_head)]
        decoded = decoded[0, values["eval/decoded/index"]]
        np.testing.assert_allclose(decoded, values["eval/decoded/boxes"], atol=2e-3, rtol=1e-3)
    check_final_boxes(model, found, values)


def check_final_boxes(model, found, values):
    firm = values["eval/final/firm"]
    if not model.settings.roi_head:  # `firm` overlooks that boxes whose rectified score is 0 tie for the last place
        firm = firm & (values["eval/final/scores"] > 0)
    boxes, scores, labels = (values[f"eval/final/{name}"][firm] for name in ("boxes", "scores", "labels"))
    other_class = torch.from_numpy(labels)[:, None] != found["pred_labels"]  # one anchor can give a box of each
    nearest = (torch.cdist(torch.from_numpy(boxes), found["pred_boxes"]) + other_class).argmin(1)
    np.testing.assert_allclose(found["pred_boxes"][nearest], boxes, atol=2e-3, rtol=1e-3)
    np.testing.assert_allclose(found["pred_scores"][nearest], scores, atol=5e-4)
    assert found["pred_labels"][nearest].tolist() == labels.tolist()
    assert abs(len(found["pred_labels"]) - len(values["eval/final/labels"])) <= (~firm).sum()


def stored_order(head):
    """Our anchor numbers in OpenPCDet's order, which with several heads has the cell last."""
    numbers = torch.arange(len(head.anchors.boxes()))
    return numbers.view(-1, head.anchors.per_cell).T.flatten() if hasattr(head, "rpn_heads") else numbers


def check_anchor_targets(head, gt_boxes, values, _):
    order = stored_order(head)
    (labels, boxes), anchors = (own[:, order] for own in head.anchors.match(gt_boxes)), head.anchors.boxes()[order]
    positive, expected = tuple(values["train/targets/positive"].T), np.zeros(labels.shape, int)
    expected[tuple(values["train/targets/ignored"].T)], expected[positive] = -1, values["train/targets/label"]
    assert np.array_equal(labels, expected)
    np.testing.assert_allclose(anchors[positive[1]], values["train/targets/anchor"], atol=1e-6)
    codes = encode_boxes(boxes, anchors, head.coder.encode_angle_by_sincos)
    np.testing.assert_allclose(codes[positive], values["train/targets/box"], atol=1e-5)
    if head.direction_bins:
        assert direction_bin(boxes[positive][:, 6], 0.78539, 2).tolist() == values["train/targets/direction"].tolist()


def check_center_targets(head, gt_boxes, values, predictions):
    centers, masks = head.centers(gt_boxes)
    heat, rows = head.targets(centers, predictions.sites)
    row_of = {(frame, y, x): row for row, (frame, x, y) in enumerate(predictions.sites.tolist())}
    for number, (own, classes) in enumerate(zip(masks.unbind(2), head.classes_by_head, strict=True)):
        stored = {key.split("/")[-1]: value for key, value in values.items() if f"train/targets/{number}/" in key}
        assert rows[own].tolist() == [row_of[tuple(site)] for site in stored["cell"].tolist()]
        np.testing.assert_allclose(centers.codes(predictions.sites[rows][..., 1:])[own], stored["box"], atol=1e-5)
        got = [heat[row_of[frame, y, x], classes[c]] for frame, c, y, x in stored["heatmap_at"].tolist()]
        np.testing.assert_allclose(got, stored["heatmap_values"], atol=1e-6)
        assert heat[:, classes].sum().item() == pytest.approx(stored["heatmap_sum"], rel=1e-5)


def ties_with_the_next(predictions):
    """Queries are numbered by their heat, so rounding decides the order of these."""
    return predictions.heat.diff() > -5e-5


def check_query_targets(head, gt_boxes, values, predictions):
    centers = head.centers(gt_boxes)
    rows = head.match(predictions, centers)
    frames, queries = (rows >= 0).nonzero().T
    tied = torch.nn.functional.pad(ties_with_the_next(predictions), (1, 1))
    firm = ~(tied[:, :-1] | tied[:, 1:]).numpy()
    assert np.array_equal((predictions.classes + 1)[firm], values["train/targets/query_label"][firm])
    assert (centers.classes[frames, rows[frames, queries]] + 1).tolist() == values["train/targets/label"].tolist()
    codes = centers.codes(0)[frames, rows[frames, queries]][:, [0, 1, 2, 3, 4, 5, 7, 6, 8, 9]]
    np.testing.assert_allclose(codes, values["train/targets/box"], atol=1e-5, rtol=1e-6)
    heat = centers.heatmap(*predictions.heatmap.shape[1:]).flatten()
    assert heat.nonzero()[:, 0].tolist() == values["train/targets/heatmap_index"].tolist()
    np.testing.assert_allclose(heat[heat > 0], values["train/targets/heatmap_values"], atol=1e-6)


def settle_ties_as_stored(values, monkeypatch):
    """Under an L1 cost many matchings tie exactly. Ours must use the same queries and cost what the stored one does."""
    match, assign, costs = TransFusionHead.match, transfusion_head.assign, []

    def stored_match(head, predictions, centers):
        ours, (frames, stored) = match(head, predictions, centers), values["train/targets/positive"].T
        own_frames, queries = (ours >= 0).nonzero().T
        ranks = torch.nn.functional.pad(~ties_with_the_next(predictions), (1, 0)).cumsum(1)
        assert (own_frames.tolist(), ranks[frames, queries].tolist()) == (
            frames.tolist(),
            ranks[frames, stored].tolist(),
        )
        apart = centers.codes(0)[frames, :, :3] - torch.from_numpy(values["train/targets/box"][:, None, :3])
        theirs = ours.clone()
        theirs[frames, queries] = apart.norm(dim=2).argmin(1)
        totals = [costs[-1][frames, queries, rows[frames, queries]].double().sum().item() for rows in (ours, theirs)]
        assert totals[0] == pytest.approx(totals[1], abs=1e-6)
        return theirs

    monkeypatch.setattr(transfusion_head, "assign", lambda own, used: costs.append(own) or assign(own, used))
    monkeypatch.setattr(TransFusionHead, "match", stored_match)


@every_reference
def test_training(reference, monkeypatch):
    settle_ties_as_stored(reference.values, monkeypatch)
    check_training(reference, *run(reference, "train", reference.config))


def check_training(reference, model, batch, stages, output):
    (result, terms, _), values = output, reference.values
    check_voxels_and_stages(reference, "train", batch, stages)
    np.testing.assert_allclose(batch["gt_boxes"], values["train/gt_boxes"], atol=1e-6)

    checks = {"anchor": check_anchor_targets, "0/cell": check_center_targets, "query_label": check_query_targets}
    check = None
    if model.dense_head:
        [check] = [check for key, check in checks.items() if f"train/targets/{key}" in values]
        check(model.dense_head, batch["gt_boxes"], values, stages["dense_head"])
    if "train/targets/foreground" in values:
        logits = stages["backbone_3d.cls_conv"]
        rows, groups = model.backbone_3d.targets(logits, batch["gt_boxes"]).nonzero().T
        sites = np.insert(logits.indices[rows].numpy(), 1, groups, axis=1)
        assert sorted(sites.tolist()) == sorted(values["train/targets/foreground"].tolist())
        del terms["backbone_3d_loss"]
    if model.settings.roi_head:
        check_second_stage(model, batch, stages, values, "train")
        terms.pop("point_loss", None)
    for name, term in {**terms, "total": result["loss"]}.items():
        name = "loss_trans" if name == "rpn_loss" and check is check_query_targets else name
        assert term.item() == pytest.approx(values[f"train/loss/{name}"], rel=5e-4), name

    result["loss"].backward()
    check_gradients(reference, model.get_parameter)
    for name, after in zip(values["train/bn/names"], values["train/bn/after"], strict=True):
        layer = model.get_submodule(name)
        np.testing.assert_allclose(
            torch.stack([layer.running_mean[:4], layer.running_var[:4]]), after, atol=1e-5, rtol=1e-3
        )


def check_gradients(reference, parameter_named):
    values = reference.values
    norms = values["train/grad/norm"]
    for name, norm, probe in zip(values["train/grad/names"], norms, values["train/grad/probe"], strict=True):
        gradient, scale = parameter_named(name).grad.double().numpy(), norm + 1e-4 * norms.max()
        assert abs(np.linalg.norm(gradient) - norm) <= 2e-2 * scale, name
        assert (
            abs(np.sum(gradient * reference.weights["noise"](f"probe/{name}", gradient.shape)) - probe) <= 0.1 * scale
        ), name
