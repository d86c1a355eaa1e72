"""A whole head that a user defines through public names, and names in a YAML."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.runs import ROOT
from harness.shrunk import shrunk
from pcdet import config
from pcdet.models import Candidates, DenseHead, dense_heads, register
from pcdet.training import GuardedStep

MODEL = """
_BASE_CONFIG_: {base}
MODEL:
  DENSE_HEAD: {{NAME: FirstObject, BOX_WEIGHT: 2, ANCHOR_GENERATOR_CONFIG: null, USE_DIRECTION_CLASSIFIER: null}}
"""


class FirstObject(DenseHead):
    """Pools the whole map, and predicts the frame's first object."""

    class Settings(config.Settings):
        box_weight: float = 1.0

    def __init__(self, settings, layout):
        super().__init__(layout)
        self.settings = settings
        self.linear = nn.Linear(layout.channels, 7 + len(layout.class_names))

    def forward(self, batch):
        values = self.linear(batch["spatial_features_2d"].mean((2, 3)))
        return Candidates(boxes=values[:, None, :7], logits=values[:, None, 7:])

    def losses(self, predictions, batch):
        first = batch["gt_boxes"][:, 0]
        return {
            "box_loss": self.settings.box_weight * functional.mse_loss(predictions.boxes[:, 0], first[:, :7]),
            "class_loss": functional.cross_entropy(predictions.logits[:, 0], first[:, 7].long() - 1),
        }

    def decode(self, predictions):
        return predictions


@pytest.fixture
def registered():
    register("DENSE_HEAD")(FirstObject)
    yield
    del dense_heads.__all__["FirstObject"]


@pytest.mark.usefixtures("registered")
def test_a_new_head_learns_and_detects(tmp_path):
    path = tmp_path / "model.yaml"
    path.write_text(MODEL.format(base=ROOT / "cfgs" / "kitti_models" / "pointpillar.yaml"))
    model, make_batch = shrunk(path)
    batch = make_batch((300, 1))
    model.dense_head.linear.weight.data.zero_()
    for module in model.modules():
        if hasattr(module, "running_mean"):
            module.eval()

    # This rate takes the bias straight to the minimum of the box loss, 2 * mean((bias - box)^2) over 7 values.
    step = GuardedStep(model, torch.optim.SGD([model.dense_head.linear.bias], lr=7 / 4))
    assert step(batch).frames == 1

    with torch.no_grad():
        [found], recall = model.eval()(batch)
    torch.testing.assert_close(found["pred_boxes"], batch["gt_boxes"][0, :, :7])
    assert found["pred_labels"].tolist() == batch["gt_boxes"][0, :, 7].tolist()
    assert recall["rcnn_0.7"] == 1
