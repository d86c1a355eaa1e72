"""BEVFusion and MSMDFusion, against the values that OpenPCDet and MSMDFusion's own code compute."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness.runs import ROOT
from pcdet.config import load_config
from pcdet.datasets import Pipeline, Scene, collate
from pcdet.datasets.cameras import warps
from pcdet.io.images import read_image
from pcdet.io.msmdfusion_checkpoint import convert_msmdfusion, our_name
from pcdet.models import Detector
from pcdet.models.fusion import gated_conv, lift_splat
from pcdet.models.fusion.projection import inverted
from pcdet.models.layout import IMAGENET_MEAN, IMAGENET_STD
from pcdet.structures import Camera
from pcdet.structures.cameras import LiftedPoints
from tests.models import test_reference as checks

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")]


def pipeline_without_chance(config, mode):
    data = dict(config.DATA_CONFIG, DATA_AUGMENTOR=None)
    data["DATA_PROCESSOR"] = [step for step in data["DATA_PROCESSOR"] if step.NAME != "shuffle_points"]
    return Pipeline(data, config.CLASS_NAMES, mode == "train")


def cameras_as_drawn(shared, values, mode, frame, settings):
    """The real frame's cameras, through our own warps with the stored draws."""
    folder = shared / "data" / "nuscenes_cameras"
    records = json.loads((folder / "frame.json").read_text())["cameras"].values()
    cameras = []
    for record, draws in zip(records, values[f"{mode}/cameras/draws"][frame], strict=True):
        factor, left, _, _, _, is_mirrored, degrees = draws.tolist()
        camera = Camera.from_calibration(record["intrinsic"], record["camera_from_lidar"])
        camera = warps.resized(camera.replace(image=read_image(folder / record["file"])), factor, int(left), settings)
        if is_mirrored:
            camera = warps.mirrored(camera)
        cameras.append(warps.rotated(camera, degrees).moved(values[f"{mode}/cameras/lidar_aug_matrix"][frame]))
    return tuple(cameras)


def settle_fragile_cells(values, mode, stages, monkeypatch):
    """Rounding decides the cell of a point within 0.05 mm of a cell's edge. The list has those that were kept."""
    compute = lift_splat.frustum_cells

    def settled(frustum, projections, axes):
        u, v, depth = frustum.unbind(3)
        homogeneous = torch.stack([u * depth, v * depth, depth, torch.ones_like(u)], dim=3)
        stages["cameras/frustum_points"] = torch.einsum("bnij,dhwj->bndhwi", inverted(projections), homogeneous)

        cells = compute(frustum, projections, axes).permute(0, 1, 4, 2, 3).contiguous()
        outer_edges = torch.tensor([[axis.low - axis.step, axis.high] for axis in axes])
        cells[((stages["cameras/frustum_points"][..., None] - outer_edges).abs() < 2.5e-5).flatten(-2).any(-1)] = -1
        index, *cell = torch.from_numpy(values[f"{mode}/cameras/fragile"]).long().T
        numbers, is_inside = index // cells[0].numel(), True
        for position, axis in zip(cell, axes, strict=True):
            numbers, is_inside = numbers * axis.cells + position, is_inside & (position >= 0) & (position < axis.cells)
        cells.view(-1)[index] = numbers.where(is_inside, -1).int()
        assert (cells >= 0).flatten(2).sum(2).tolist() == values[f"{mode}/cameras/frustum_kept"].tolist()
        return cells.permute(0, 1, 3, 4, 2)

    monkeypatch.setattr(lift_splat, "frustum_cells", settled)


def queries_in_stored_order(predictions, values):
    """Two queries whose heat ties may change places. The decoder does not depend on their order."""
    differs = predictions.classes + 1 != torch.from_numpy(values["train/targets/query_label"])
    frames, first = (checks.ties_with_the_next(predictions) & differs[:, :-1] & differs[:, 1:]).nonzero().T
    order = torch.arange(differs.shape[1]).repeat(len(differs), 1)
    order[frames, first], order[frames, first + 1] = first + 1, first
    rows = torch.arange(len(differs))[:, None], order
    return predictions._replace(
        **{key: getattr(predictions, key)[rows] for key in ("classes", "origins", "logits", "codes")}
    )


def run_bevfusion(shared, reference, mode, config_file, monkeypatch):
    overrides = [(key, json.dumps(value)) for key, value in reference.meta["overrides"].items()]
    config, values = load_config(config_file, overrides), reference.values
    pipeline, scenes = pipeline_without_chance(config, mode), []
    for frame in range(2 if mode == "train" else 1):
        points = np.delete(reference.inputs[f"points_{frame}"], values[f"{mode}/left_out/{frame}"], axis=0)
        boxes = reference.inputs[f"gt_boxes_{frame}"]
        names = reference.inputs["class_names"][boxes[:, -1].astype(int) - 1]
        cameras = cameras_as_drawn(shared, values, mode, frame, pipeline.settings.camera_settings.image)
        scene = Scene(str(frame), points, boxes[:, :-1], names, cameras=cameras)
        scenes.append(pipeline(scene, np.random.default_rng(0), images=False))
    batch, model = collate(scenes, config.CLASS_NAMES), Detector(config.MODEL, pipeline.layout)

    state = {
        key: torch.from_numpy(np.asarray(own)) for key, own in reference.weights["state_dict"](reference.folder).items()
    }
    assert list(model.state_dict()) == list(state)
    for key, ours in model.state_dict().items():
        if key.endswith(("relative_position_index", ".dx", ".bx", ".nx", ".frustum")):
            torch.testing.assert_close(ours, state[key])
    model.load_state_dict(state)

    if mode == "train":
        model.dense_head.register_forward_hook(lambda _, __, output: queries_in_stored_order(output, values))
        # The stored values have the rounding of torch's BatchNorm, which is 1.5e-4 from float64 where our fused one is
        # 5e-6. That moves the gradients of `dtransform` by 2%. A hook brings torch's layer back.
        for layer in model.backbone_3d.modules():
            if isinstance(layer, torch.nn.BatchNorm1d):
                layer.register_forward_hook(lambda *_: None)

    stages = {}
    images = batch["camera_images"].permute(0, 1, 4, 2, 3) / 255
    stages["camera_imgs"] = (images - torch.tensor(IMAGENET_MEAN)[:, None, None]) / torch.tensor(IMAGENET_STD)[
        :, None, None
    ]
    keys = checks.STAGE_KEYS | {"vtransform": "spatial_features_img", "fuser": "spatial_features"}

    def keep(name, output):
        if name == "vfe":
            output = SimpleNamespace(features=output["voxel_features"], indices=output["voxel_coords"])
        elif name == "neck":
            output = output["image_fpn"][0]
        elif name.startswith("image_backbone."):
            output = output.flatten(1, 2)
        stages[name] = output[keys[name]] if name in keys else output

    for name in {*reference.meta[f"{mode}_stages"], "dense_head"} - {
        "camera_imgs",
        "vtransform.depth",
        "vtransform.pooled",
    }:
        model.get_submodule(name).register_forward_hook(lambda _, __, output, name=name: keep(name, output))
    for name, layer in {"depth": model.vtransform.dtransform, "pooled": model.vtransform.downsample}.items():
        layer.register_forward_pre_hook(lambda _, inputs, name=name: keep(f"vtransform.{name}", inputs[0]))
    settle_fragile_cells(values, mode, stages, monkeypatch)
    reference.meta[f"{mode}_stages"].append("cameras/frustum_points")

    with torch.set_grad_enabled(mode == "train"):
        output = model.train(mode == "train")(batch)
    depth_pixels = (stages["vtransform.depth"] > 0).flatten(1).sum(1)
    assert depth_pixels.tolist() == values[f"{mode}/cameras/depth_pixels"].ravel().tolist()
    return model, batch, stages, output


@pytest.mark.parametrize("ours", [False, True], ids=["theirs", "ours"])
def test_bevfusion_in_evaluation(shared, ours, monkeypatch):
    reference = checks.open_reference(shared, "nuscenes_bevfusion")
    config = ROOT / reference.meta["config"] if ours else reference.config
    model, batch, stages, ([found], _) = run_bevfusion(shared, reference, "eval", config, monkeypatch)
    order = torch.cdist(torch.from_numpy(reference.values["eval/final/boxes"]), found["pred_boxes"]).argmin(1)
    heat = stages["dense_head"].heat[0]
    torch.testing.assert_close(heat[order], heat, rtol=0, atol=5e-5)  # only queries that tie have changed places
    stages |= {name: own[..., order] for name, own in stages.items() if "decoder" in name or "prediction_head" in name}
    checks.check_voxels_and_stages(reference, "eval", batch, stages)
    checks.check_final_boxes(model, found, reference.values)


def test_bevfusion_in_training(shared, monkeypatch):
    reference = checks.open_reference(shared, "nuscenes_bevfusion/half_size")
    checks.settle_ties_as_stored(reference.values, monkeypatch)
    checks.check_training(reference, *run_bevfusion(shared, reference, "train", reference.config, monkeypatch))


def msmdfusion_scene(inputs, frame, image_size):
    cameras = []
    pixels = np.column_stack([inputs[f"pixels_{frame}"], inputs[f"real_{frame}"]]).astype(np.float32)
    for number, matrix in enumerate(inputs["lidar2img"]):
        rows = inputs[f"camera_{frame}"] == number
        lifted = LiftedPoints(inputs[f"lifted_{frame}"][rows], pixels[rows], matrix[:3])
        cameras.append(Camera(matrix, np.zeros((*image_size, 3), np.uint8), lifted=lifted))
    no_boxes = np.zeros((0, 9), np.float32)
    return Scene(str(frame), inputs[f"points_{frame}"], no_boxes, np.zeros(0, str), cameras=tuple(cameras))


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_msmdfusions_encoder(shared, mode, monkeypatch):
    reference = checks.open_reference(shared, "nuscenes_msmdfusion_encoder")
    values, given, noise = reference.values, reference.meta["overrides"], reference.weights["noise"]
    overrides = {
        "DATA_CONFIG.POINT_CLOUD_RANGE": given["point_cloud_range"],
        "DATA_CONFIG.CAMERA_CONFIG.IMAGE.FINAL_DIM": given["padded_image_size"],
        "MODEL.FUSER.NUM_CENTRES": given["fps_num_list"][0],
        "MODEL.VTRANSFORM.RELEASED_FORM": True,
        "MODEL.BACKBONE_3D.FROZEN": False,
    }
    config = load_config(
        ROOT / "cfgs/nuscenes_models/msmdfusion.yaml", [(key, str(own)) for key, own in overrides.items()]
    )
    pipeline, rng = pipeline_without_chance(config, mode), np.random.default_rng(0)
    scenes = [msmdfusion_scene(reference.inputs, frame, given["padded_image_size"]) for frame in range(2)]
    batch = collate([pipeline(scene, rng, images=False) for scene in scenes], config.CLASS_NAMES)
    batch["image_fpn"] = [torch.from_numpy(noise(f"fpn/{n}", (12, 256, 32 >> n, 56 >> n))).float() for n in range(3)]

    model = Detector(config.MODEL, pipeline.layout).train(mode == "train")
    state = {
        key: torch.from_numpy(np.asarray(own)) for key, own in reference.weights["state_dict"](reference.folder).items()
    }
    missing, unexpected = model.load_state_dict(convert_msmdfusion(state), strict=False)
    assert not unexpected
    assert not [key for key in missing if key.startswith(("backbone_3d", "vtransform", "fuser"))]

    stages, partners, find_partners = {}, [], gated_conv.find_partners
    for name in reference.meta[f"{mode}_stages"]:
        if not name.startswith(("lidar.", "camera.")):
            layer = model.get_submodule(our_name(f"{name}.").rstrip("."))
            layer.register_forward_hook(lambda _, __, output, name=name: stages.update({name: output}))
    for scale in range(1, 5):
        model.get_submodule(f"fuser.scale_{scale}").register_forward_pre_hook(
            lambda _, inputs, scale=scale: stages.update({f"lidar.{scale}": inputs[0], f"camera.{scale}": inputs[1]})
        )

    def record_partners(sites, lidar_sites, *others):
        partners.append((sites[:, 0], lidar_sites[:, 0], find_partners(sites, lidar_sites, *others)))
        return partners[-1][2]

    monkeypatch.setattr(gated_conv, "find_partners", record_partners)
    for component in (model.vfe, model.backbone_3d, model.map_to_bev_module, model.vtransform, model.fuser):
        batch = component(batch)
    checks.check_stages(reference, mode, stages)

    if mode == "eval":
        for scale, (frames, lidar_frames, rows) in enumerate(partners, start=1):
            assert len(stages[f"camera.{scale}"].indices) - len(rows) == values[f"eval/shared/{scale}"]
            in_frame = (rows - frames * (lidar_frames == 0).sum()).where(rows >= 0, -1)
            for frame in range(2):
                assert in_frame[frames == frame].tolist() == values[f"eval/partner/{scale}/{frame}"].tolist()
        return
    fused = batch["spatial_features"]
    loss = (fused * torch.from_numpy(noise("cotangent", fused.shape)).float()).mean()
    assert loss.item() == pytest.approx(values["train/loss/total"], rel=5e-4)
    loss.backward()
    checks.check_gradients(reference, lambda name: model.get_parameter(our_name(name)))
