import math

import pytest
import torch

from pcdet.config.settings import parse_settings
from pcdet.models import Layout
from pcdet.models.dense_heads.transfusion_head import QueryPredictions, TransFusionHead
from pcdet.ops import VoxelGrid

LAYOUT = Layout(("A", "B"), VoxelGrid((-4, -3, -2, 4, 3, 2), (1, 1, 4)), channels=4)


def test_queries_that_give_the_labels_have_no_box_loss_and_decode_to_them():
    settings = parse_settings(TransFusionHead.Settings, {"NUM_PROPOSALS": 3, "HIDDEN_CHANNEL": 8}, "")
    head = TransFusionHead(settings, LAYOUT)
    gt_boxes = torch.tensor([[[1.3, -2.1, 0.2, 3, 1, 1.5, 2.5, 2], [-3.2, 1.4, -1, 1, 1, 2, -0.4, 1]]])
    predictions = QueryPredictions(
        heatmap=torch.zeros(1, 2, 6, 8),
        classes=torch.tensor([[0, 0, 1]]),
        heat=torch.tensor([[0.8, 0, 0.4]]),
        origins=torch.full((1, 3, 2), 2.5),
        logits=torch.tensor([[[0.0, -30], [-30, -30], [-30, 0]]]),
        codes=head.centers(gt_boxes).codes(2.5)[:, [1, 1, 0]],
        extra_outputs={},
    )

    terms = head.losses(predictions, {"gt_boxes": gt_boxes})
    assert [terms["loss_bbox"], terms["loss_cls"]] == pytest.approx([0, 0.25 * 0.25 * math.log(2)], abs=1e-6)
    [found] = head.decode(predictions)
    torch.testing.assert_close(found["pred_boxes"], gt_boxes[0, [1, 0], :7])
    assert found["pred_labels"].tolist() == [1, 2]
    assert found["pred_scores"].tolist() == pytest.approx([0.4, 0.2])
