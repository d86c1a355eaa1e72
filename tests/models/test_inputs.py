import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from harness.runs import tiny_experiment
from harness.shrunk import SHIPPED, shrunk
from pcdet.config import load_config
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.experiment import Experiment
from pcdet.models.batch_parts import select_frames
from pcdet.models.inputs import ModelInputs, inputs_of
from pcdet.models.vfe.mean import MeanVFE


@pytest.mark.parametrize(
    ("name", "points", "averaged"),
    [
        ("second", False, True),
        ("pointpillar", False, False),
        ("pv_rcnn", True, True),
        ("centerpoint_dyn_pillar", True, False),
        ("cbgs_voxel0075_voxelnext_doubleflip", True, True),
    ],
)
def test_what_the_shipped_models_read(name, points, averaged):
    path = next(path for path in SHIPPED if path.stem == name)
    inputs = inputs_of(Experiment(load_config(path), path).build_model())
    assert (inputs.points, inputs.averaged_voxels is not None) == (points, averaged)


@pytest.mark.parametrize("max_of_last", [False, True])
def test_a_lean_batch_gives_the_same_bits_whole_and_split(scenes, max_of_last):
    experiment = tiny_experiment(scenes, MODEL__VFE__MAX_OF_LAST=max_of_last)
    model = experiment.build_model()
    samples = experiment.samples(training=True)
    request = Request(0, range(3))
    lean = samples.for_model(model).load(request).batch
    whole = samples.load(request).batch
    assert whole.keys() - lean.keys() == {"points", "voxels"}
    for frames in ([0, 1, 2], [0, 2]):
        losses = [model(select_frames(batch, frames))[0]["loss"] for batch in (lean, whole)]
        assert torch.equal(*losses)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_no_shipped_model_reads_what_it_has_not_declared(path):
    model, make_batch = shrunk(path)
    batch = make_batch((50, 1))
    inputs = inputs_of(model)
    if not inputs.points:
        del batch["points"]
    if inputs.averaged_voxels:
        batch = model.vfe(batch)
        del batch["voxels"]
    with torch.no_grad():
        assert model(batch)[0]["loss"].isfinite()
        assert len(model.eval()(batch)[0]) == 1


class Encoder(MeanVFE):
    pass


def test_a_model_with_any_code_of_its_user_gets_everything(scenes, monkeypatch):
    model = tiny_experiment(scenes).build_model()
    with model.dense_head.register_forward_pre_hook(lambda *_: None):
        assert inputs_of(model) == ModelInputs()
    with register_module_forward_hook(lambda *_: None):
        assert inputs_of(model) == ModelInputs()
    with monkeypatch.context() as patch:
        patch.setattr(MeanVFE, "forward", lambda self, batch: batch)
        assert inputs_of(model) == ModelInputs()
    assert inputs_of(model) != ModelInputs()
    model.vfe = Encoder(model.vfe.settings, model.layout)
    assert inputs_of(model) == ModelInputs()
