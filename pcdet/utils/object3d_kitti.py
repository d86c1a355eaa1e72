"""OpenPCDet's import path for `pcdet.compat.object3d_kitti`."""

from pcdet.compat.object3d_kitti import Object3d, cls_type_to_id, get_objects_from_label

__all__ = ["Object3d", "cls_type_to_id", "get_objects_from_label"]
