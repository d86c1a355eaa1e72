"""Modules and a data set as one would write them for OpenPCDet."""

import numpy as np
import torch
from torch import nn

from pcdet import datasets
from pcdet.models import backbones_2d, backbones_3d, dense_heads
from pcdet.models.backbones_2d import map_to_bev
from pcdet.models.backbones_3d import vfe
from pcdet.models.backbones_3d.vfe.vfe_template import VFETemplate
from pcdet.utils.spconv_utils import replace_feature, spconv


class FirstPoint(VFETemplate):
    """Encodes a voxel by its first point."""

    def __init__(self, model_cfg, num_point_features, **kwargs):
        super().__init__(model_cfg=model_cfg)
        self.linear = nn.Linear(num_point_features, model_cfg.WIDTH)

    def get_output_feature_dim(self):
        return self.model_cfg.WIDTH

    def forward(self, batch_dict, **kwargs):
        batch_dict[self.model_cfg.get("KEY", "voxel_features")] = self.linear(batch_dict["voxels"][:, 0])
        return batch_dict


class OneStride(nn.Module):
    """A sparse backbone of one strided layer."""

    def __init__(self, model_cfg, input_channels, grid_size, **kwargs):
        super().__init__()
        self.sparse_shape = grid_size[::-1] + [1, 0, 0]  # noqa: RUF005  (an array)
        self.num_point_features = 3
        self.conv = spconv.SparseConv3d(input_channels, 3, (9, 4, 4), (9, 4, 4), indice_key="down")

    def forward(self, batch_dict):
        features = batch_dict["voxel_features"]
        coords = batch_dict["voxel_coords"].int()
        out = self.conv(spconv.SparseConvTensor(features, coords, self.sparse_shape, batch_dict["batch_size"]))
        batch_dict.update(
            encoded_spconv_tensor=replace_feature(out, out.features.relu()), encoded_spconv_tensor_stride=4
        )
        return batch_dict


class Summed(nn.Module):
    """Scatters pillars onto the bird's-eye map."""

    def __init__(self, model_cfg, grid_size, **kwargs):
        super().__init__()
        self.nx, self.ny, _ = grid_size

    def forward(self, batch_dict):
        features = batch_dict["pillar_features"]
        frame, _, y, x = batch_dict["voxel_coords"].long().unbind(1)
        canvas = features.new_zeros(batch_dict["batch_size"], self.ny, self.nx, features.shape[1])
        batch_dict["spatial_features"] = canvas.index_put((frame, y, x), features, accumulate=True).permute(0, 3, 1, 2)
        return batch_dict


class Halving(nn.Module):
    """A 2D backbone that halves the map."""

    def __init__(self, model_cfg, input_channels):
        super().__init__()
        self.conv = nn.Conv2d(input_channels, 5, 2, 2)
        self.num_bev_features = 5

    def forward(self, data_dict):
        data_dict["spatial_features_2d"] = self.conv(data_dict["spatial_features"])
        return data_dict


class OneBox(nn.Module):
    """Predicts one box. It keeps state between calls and overwrites the batch, which the adapter must undo."""

    def __init__(self, model_cfg, input_channels, num_class, class_names, grid_size, point_cloud_range, **kwargs):
        super().__init__()
        self.linear = nn.Linear(input_channels, 7 + num_class)
        self.forward_ret_dict = {}

    def forward(self, data_dict):
        output = self.linear(data_dict["spatial_features_2d"].mean((2, 3)))[:, None]
        if self.training:
            self.forward_ret_dict.update(output=output, target=data_dict["gt_boxes"][:, :1, :7].clone())
            data_dict["gt_boxes"].zero_()
        else:
            boxes = torch.cat([output[..., :3], output[..., 3:6].exp(), output[..., 6:7]], dim=2)
            data_dict.update(batch_box_preds=boxes, batch_cls_preds=output[..., 7:], cls_preds_normalized=False)
        return data_dict

    def get_loss(self):
        loss = (self.forward_ret_dict["output"][..., :7] - self.forward_ret_dict["target"]).abs().mean()
        return loss, {"own_term": loss.item()}


class Cubes(datasets.DatasetTemplate):
    """Each frame is a cube of random points."""

    def __len__(self):
        return self.dataset_cfg.FRAMES

    def __getitem__(self, index):
        points = np.random.default_rng(index).uniform(-1, 1, (200, 4)) + np.array([5 + index, 0, -1, 1])
        boxes = np.array([[5 + index, 0, -1, 2, 2, 2, 0]])
        sample = {"points": points, "gt_boxes": boxes, "gt_names": np.array(["Car"]), "frame_id": index}
        return self.prepare_data(sample)


vfe.__all__["FirstPoint"] = FirstPoint
backbones_3d.__all__["OneStride"] = OneStride
map_to_bev.__all__["Summed"] = Summed
backbones_2d.__all__["Halving"] = Halving
dense_heads.__all__["OneBox"] = OneBox
datasets.__all__["Cubes"] = Cubes
