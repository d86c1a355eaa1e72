"""OpenPCDet's own `second.yaml`, against the values that OpenPCDet computes with it."""

import json
import runpy
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pcdet.config import load_config
from pcdet.datasets import Pipeline, Scene, collate
from pcdet.models import Detector
from pcdet.models.box_coder import direction_bin, encode_boxes
from tests.support.runs import ROOT

pytestmark = pytest.mark.filterwarnings("error::pcdet.config.settings.UnknownKeyWarning")


def crc(rows):
    return zlib.crc32(np.ascontiguousarray(rows, "<i4").tobytes())


@pytest.fixture(scope="module")
def reference(shared):
    folder = shared / "reference" / "kitti_second"
    return SimpleNamespace(
        folder=folder,
        values=dict(np.load(folder / "values.npz")),
        meta=json.loads((folder / "meta.json").read_text()),
        inputs=np.load(shared / "reference" / "inputs" / "kitti.npz"),
        weights=runpy.run_path(str(shared / "reference" / "weights.py")),
        config=shared / "data" / "openpcdet_cfgs" / "cfgs" / "kitti_models" / "second.yaml",
    )


def run(reference, mode, config_file):
    """Returns the model, the batch, each stage's output and the result."""
    overrides = [("DATA_CONFIG.DATA_PROCESSOR.shuffle_points.SHUFFLE_ENABLED", "{train: false, test: false}")]
    config = load_config(config_file, [*overrides, ("DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST", "[]")])
    pipeline, scenes = Pipeline(config.DATA_CONFIG, config.CLASS_NAMES, mode == "train"), []
    for frame in range(2 if mode == "train" else 1):
        boxes = reference.inputs[f"gt_boxes_{frame}"]
        names = reference.inputs["class_names"][boxes[:, -1].astype(int) - 1]
        scenes.append(pipeline(Scene(str(frame), reference.inputs[f"points_{frame}"], boxes[:, :7], names), None))
    batch, model = collate(scenes, config.CLASS_NAMES), Detector(config.MODEL, pipeline.layout)
    state = reference.weights["state_dict"](reference.folder)
    assert list(model.state_dict()) == list(state)
    model.load_state_dict({key: torch.from_numpy(np.asarray(value)) for key, value in state.items()})

    stages, keys = (
        {},
        {"vfe": "voxel_features", "map_to_bev_module": "spatial_features", "backbone_2d": "spatial_features_2d"},
    )
    for name in [*reference.meta[f"{mode}_stages"], "dense_head"]:
        model.get_submodule(name).register_forward_hook(
            lambda _, __, output, name=name: stages.update({name: output[keys[name]] if name in keys else output})
        )
    with torch.set_grad_enabled(mode == "train"):
        return model, batch, stages, model.train(mode == "train")(batch)


def check_voxels_and_stages(reference, mode, batch, stages):
    def stored(name):
        return reference.values[f"{mode}/{name}"]

    assert batch["points"][:, 0].long().bincount().tolist() == stored("num_points").tolist()
    assert crc(batch["voxel_coords"]) == stored("voxels/ordered_crc")
    assert crc(batch["voxel_num_points"]) == stored("voxels/num_points_crc")
    for name in reference.meta[f"{mode}_stages"]:
        output = stages[name]
        if f"{mode}/{name}/coords" in reference.values:
            features, coords = (output, batch["voxel_coords"]) if name == "vfe" else (output.features, output.indices)
            assert crc(sorted(coords.tolist())) == stored(f"{name}/coords_crc"), name
            row_of = {tuple(site): row for row, site in enumerate(coords.tolist())}
            got = features[[row_of[tuple(site)] for site in stored(f"{name}/coords").tolist()]]
        else:
            features, got = output, output.flatten()[stored(f"{name}/index")]
        expected = stored(f"{name}/values")
        assert list(features.shape) == stored(f"{name}/shape").tolist(), name
        error = np.abs(got.detach().numpy() - expected) / (np.abs(expected) + np.sqrt(np.mean(expected**2)))
        assert error.max() <= (5e-3 if mode == "train" else 1e-3), name


@pytest.mark.parametrize("ours", [False, True], ids=["their config", "our config"])
def test_evaluation(reference, ours):
    config = ROOT / "cfgs" / "kitti_models" / "second.yaml" if ours else reference.config
    (model, batch, stages, ([found], _)), values = run(reference, "eval", config), reference.values
    check_voxels_and_stages(reference, "eval", batch, stages)
    decoded = model.dense_head.decode(stages["dense_head"]).boxes[0, values["eval/decoded/index"]]
    np.testing.assert_allclose(decoded, values["eval/decoded/boxes"], atol=2e-3, rtol=1e-3)
    boxes, scores, labels = (
        values[f"eval/final/{name}"][values["eval/final/firm"]] for name in ("boxes", "scores", "labels")
    )
    nearest = torch.cdist(torch.from_numpy(boxes), found["pred_boxes"]).argmin(1)
    np.testing.assert_allclose(found["pred_boxes"][nearest], boxes, atol=2e-3, rtol=1e-3)
    np.testing.assert_allclose(found["pred_scores"][nearest], scores, atol=5e-4)
    assert found["pred_labels"][nearest].tolist() == labels.tolist()
    assert len(found["pred_labels"]) == len(values["eval/final/labels"])


def test_training(reference):
    (model, batch, stages, (result, terms, _)), values = run(reference, "train", reference.config), reference.values
    check_voxels_and_stages(reference, "train", batch, stages)
    np.testing.assert_allclose(batch["gt_boxes"], values["train/gt_boxes"], atol=1e-6)

    head = model.dense_head
    matches, anchors = head.anchors.match(batch["gt_boxes"]), head.anchors.boxes()
    positive, expected = tuple(values["train/targets/positive"].T), np.zeros(matches.labels.shape, int)
    expected[tuple(values["train/targets/ignored"].T)], expected[positive] = -1, values["train/targets/label"]
    assert np.array_equal(matches.labels, expected)
    np.testing.assert_allclose(anchors[positive[1]], values["train/targets/anchor"], atol=1e-6)
    np.testing.assert_allclose(encode_boxes(matches.boxes, anchors)[positive], values["train/targets/box"], atol=1e-5)
    assert (
        direction_bin(matches.boxes[positive][:, 6], 0.78539, 2).tolist() == values["train/targets/direction"].tolist()
    )
    for name, term in {**terms, "total": result["loss"]}.items():
        assert term.item() == pytest.approx(values[f"train/loss/{name}"], rel=5e-4), name

    result["loss"].backward()
    norms = values["train/grad/norm"]
    for name, norm, probe in zip(values["train/grad/names"], norms, values["train/grad/probe"], strict=True):
        gradient, scale = model.get_parameter(name).grad.double().numpy(), norm + 1e-4 * norms.max()
        assert abs(np.linalg.norm(gradient) - norm) <= 2e-2 * scale, name
        assert (
            abs(np.sum(gradient * reference.weights["noise"](f"probe/{name}", gradient.shape)) - probe) <= 0.1 * scale
        ), name
    for name, after in zip(values["train/bn/names"], values["train/bn/after"], strict=True):
        layer = model.get_submodule(name)
        np.testing.assert_allclose(
            torch.stack([layer.running_mean[:4], layer.running_var[:4]]), after, atol=1e-5, rtol=1e-3
        )
