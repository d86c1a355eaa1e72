import math

import pytest
import torch

from pcdet.config.settings import parse_settings
from pcdet.models import Candidates
from pcdet.models.postprocess.recall import count_recalled
from pcdet.models.postprocess.selection import select_detections
from pcdet.models.postprocess.settings import PostProcessingSettings


@pytest.mark.parametrize(("per_class", "labels"), [(False, [2, 1]), (True, [1, 1, 2])])
def test_nms_and_recall_by_hand(per_class, labels):
    boxes = torch.tensor([[[x, 0, 0, 4, 2, 1, 0] for x in (0, 0.5, 10, 20, math.nan)]])
    scores = torch.tensor([[[0.8, 0.01], [0.01, 0.9], [0.5, 0.01], [0.2, 0.2], [0.99, 0.99]]])
    block = {"SCORE_THRESH": 0.5, "NMS_CONFIG": {"NMS_THRESH": 0.1, "MULTI_CLASSES_NMS": per_class}}
    settings = parse_settings(PostProcessingSettings, block, "")
    [found] = select_detections(Candidates(boxes, scores.logit()), settings)
    assert found["pred_labels"].tolist() == labels

    gt_boxes = torch.tensor([[11.0, 0, 0, 4, 2, 1, 0], [20, 0, 0, 4, 2, 1, 0], [0] * 7])
    recall = count_recalled([found["pred_boxes"]], [gt_boxes], settings)
    assert recall == {"gt": 2, "rcnn_0.3": 1, "rcnn_0.5": 1, "rcnn_0.7": 0}
