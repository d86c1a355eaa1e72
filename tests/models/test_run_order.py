"""Detectors of new shapes, put together from outside through public names."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from harness.runs import tiny_batch, tiny_experiment
from pcdet.datasets import Pipeline, Scene, collate
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.errors import ConfigError
from pcdet.models import Candidates, Component, Detector, PointHead, RoIHead, RoIPrediction, register, register_slot
from pcdet.models.slots import REGISTRIES, SLOTS
from pcdet.ops import use_backend
from pcdet.training import GuardedStep, GuardSettings

CAR = [8, 2, -1, 4, 2, 1.5, 0]
NMS = {"NMS_THRESH": 0.5, "NMS_POST_MAXSIZE": 4}
SECOND_STAGE = {"NAME": "Rescoring", "NMS_CONFIG": {"TRAIN": NMS, "TEST": NMS}, "TARGET_CONFIG": {"ROI_PER_IMAGE": 3}}


class PointEncoder(Component):
    """A backbone that works on points, and needs no voxels."""

    needs = ("points",)
    gives = ("point_features",)

    def __init__(self, settings, layout):
        super().__init__(layout.replace(channels=8))
        self.linear = nn.Linear(layout.channels, 8)

    def forward(self, batch):
        batch["point_features"] = self.linear(batch["points"][:, 1:])
        return batch


class CarAtEachPoint(PointHead):
    """Proposes a car around each point. The frames must have equally many points."""

    gives = ("point_logits", "candidates")

    def __init__(self, settings, layout):
        super().__init__(layout)
        self.linear = nn.Linear(layout.channels, 1)

    def forward(self, batch):
        batch["point_logits"] = self.linear(batch["point_features"])
        return batch

    def losses(self, batch):
        return {"point_loss_cls": batch["point_logits"].square().mean()}

    def candidates(self, batch):
        centres = batch["points"][:, 1:4].reshape(batch["batch_size"], -1, 3)
        shapes = centres.new_tensor(CAR[3:]).expand(*centres.shape[:2], 4)
        logits = batch["point_logits"].reshape(batch["batch_size"], -1, 1)
        return Candidates(torch.cat([centres, shapes], dim=2), logits)


class RoICentres(Component):
    """Keypoints that are picked around the proposals, as PV-RCNN++ does."""

    needs = ("rois",)
    gives = ("keypoints",)

    def __init__(self, settings, layout):
        super().__init__(layout)

    def forward(self, batch):
        batch["keypoints"] = batch["rois"][..., :3]
        return batch


class Rescoring(RoIHead):
    """Scores each RoI by its distance ahead."""

    needs = ()

    def __init__(self, settings, layout):
        super().__init__(settings, layout)
        self.scale = nn.Parameter(torch.tensor(0.1))

    def forward(self, batch, rois):
        if "keypoints" in batch:
            assert torch.equal(batch["keypoints"], rois[..., :3])
        return [RoIPrediction(self.scale * rois[..., 0].reshape(-1, 1), codes=None)]


class Gate(Component):
    """Adds to every cell of the map, the empty ones too. It starts at zero, and passes its layout on."""

    def __init__(self, settings, layout):
        super().__init__(layout)
        self.shift = nn.Parameter(torch.zeros(layout.channels, 1, 1))

    def forward(self, batch):
        features = batch["spatial_features"]
        pattern = torch.rand(features.shape[2:], generator=torch.Generator().manual_seed(1))
        return {**batch, "spatial_features": features + self.shift * pattern}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """Registrations and slots are forgotten afterwards."""
    for registry in REGISTRIES.values():
        monkeypatch.setattr(registry, "classes", dict(registry.classes))
    register("BACKBONE_3D")(PointEncoder)
    register("POINT_HEAD")(CarAtEachPoint)
    register("PFE")(RoICentres)
    register("PFE")(Gate)
    register("ROI_HEAD")(Rescoring)
    built_in = set(SLOTS)
    yield
    for name in SLOTS.keys() - built_in:
        del SLOTS[name], REGISTRIES[name]


def point_model(**slots):
    """A detector on data without a voxel step, and a batch of two frames with two points each."""
    data = {
        "DATASET": "KittiDataset",
        "DATA_PATH": "",
        "POINT_CLOUD_RANGE": [0, -9, -3, 30, 9, 1],
        "DATA_PROCESSOR": [],
    }
    pipeline = Pipeline(data, ["Car"], training=True)
    points = np.float32([[8, 2, -1, 0.5], [20, -3, -1, 0.2]])
    scene = pipeline(Scene("a", points, np.float32([CAR]), np.array(["Car"])), np.random.default_rng(0))
    blocks = {
        "BACKBONE_3D": {"NAME": "PointEncoder"},
        "POINT_HEAD": {"NAME": "CarAtEachPoint"},
        "POST_PROCESSING": {"SCORE_THRESH": 0, "NMS_CONFIG": NMS},
    }
    return Detector(blocks | slots, pipeline.layout), collate([scene, scene], ["Car"])


def second_with(scenes, **slots):
    experiment = tiny_experiment(scenes)
    return Detector(experiment.config["MODEL"] | slots, experiment.pipelines[True].layout)


def order_of_calls(model, batch):
    called = []
    for name, component in model.named_children():
        component.register_forward_hook(lambda *_, name=name: called.append(name))
    model(batch)
    return called


def test_a_detector_needs_neither_voxels_nor_a_dense_head():
    model, batch = point_model()
    before = model.backbone_3d.linear.weight.clone()
    step = GuardedStep(model, torch.optim.SGD(model.parameters(), lr=1e-3), GuardSettings(frames_per_pass=1))
    assert step(batch).frames == 2
    assert not torch.equal(model.backbone_3d.linear.weight, before)

    detections, recall = model.eval()(batch)
    assert sorted(detections[0]["pred_boxes"][:, 0].tolist()) == [8, 20]
    assert recall["rcnn_0.7"] == 2


def test_a_point_head_proposes_for_a_second_stage():
    model, batch = point_model(ROI_HEAD=SECOND_STAGE)
    total, terms, _ = model(batch)
    torch.testing.assert_close(total["loss"], terms["point_loss"] + terms["rcnn_loss"])

    detections, _ = model.eval()(batch)
    assert detections[0]["pred_boxes"][:, 0].tolist() == [20, 8]
    torch.testing.assert_close(detections[0]["pred_scores"], torch.tensor([2.0, 0.8]).sigmoid())


@pytest.mark.parametrize("training", [True, False])
def test_keypoints_wait_for_the_proposals_but_keep_their_place_in_a_checkpoint(scenes, training):
    model = second_with(scenes, PFE={"NAME": "RoICentres"}, ROI_HEAD=SECOND_STAGE).train(training)
    stored = [name for name, _ in model.named_children()]
    assert stored == ["vfe", "backbone_3d", "map_to_bev_module", "pfe", "backbone_2d", "dense_head", "roi_head"]
    called = order_of_calls(model, tiny_batch(scenes, 2))
    assert called == ["vfe", "backbone_3d", "map_to_bev_module", "backbone_2d", "dense_head", "pfe", "roi_head"]


def test_a_new_slot_runs_after_the_one_that_it_names(scenes):
    with pytest.raises(ConfigError, match="there is no slot MIXER"):
        second_with(scenes, MIXER={"NAME": "Gate"})

    register_slot("MIXER", after="MAP_TO_BEV", needs=("spatial_features",), gives=("spatial_features",))
    register("MIXER")(Gate)
    model = second_with(scenes, MIXER={"NAME": "Gate"})
    assert order_of_calls(model, tiny_batch(scenes, 1))[2:5] == ["map_to_bev_module", "mixer", "backbone_2d"]
    assert "mixer.shift" in model.state_dict()


def test_a_misspelt_slot_is_an_error(scenes):
    with pytest.raises(ConfigError, match=r"no slot ROI_HAED \(did you mean ROI_HEAD\?\)"):
        second_with(scenes, ROI_HAED=SECOND_STAGE)


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ({"PFE": {"NAME": "RoICentres"}}, r"(?s)RoICentres\) needs rois.*add a MODEL.ROI_HEAD"),
        ({"VFE": {"NAME": "MeanVFE"}}, "MeanVFE needs voxels"),
        ({"POINT_HEAD": None}, "no other component predicts boxes"),
    ],
)
def test_what_is_missing_is_named_when_the_model_is_built(slots, message):
    with pytest.raises(ConfigError, match=message):
        point_model(**slots)


def test_components_that_wait_for_each_other_are_named(monkeypatch):
    monkeypatch.setattr(PointEncoder, "needs", ("rois",))
    monkeypatch.setattr(CarAtEachPoint, "needs", ("point_features",), raising=False)
    with pytest.raises(ConfigError, match=r"(?s)wait for each other.*PointEncoder\) needs rois from MODEL.ROI_HEAD"):
        point_model(ROI_HEAD=SECOND_STAGE)


def test_the_promise_of_empty_cells_ends_at_the_next_component(scenes):
    experiment = tiny_experiment(scenes, DATA_CONFIG__POINT_CLOUD_RANGE="-32,-32,-3,32,32,1", MODEL__PFE__NAME="Gate")
    model = experiment.build_model()
    batch = experiment.samples(True).load(Request(0, [0])).batch
    gradients = {}
    for backend in ("cpu", "torch"):
        trained = copy.deepcopy(model)
        with use_backend(backend):
            trained(batch)[0]["loss"].backward()
        gradients[backend] = trained.pfe.shift.grad
    assert (gradients["cpu"] - gradients["torch"]).norm() < 1e-3 * gradients["torch"].norm()
