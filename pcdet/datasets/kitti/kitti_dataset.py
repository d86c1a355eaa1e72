"""OpenPCDet's `python -m pcdet.datasets.kitti.kitti_dataset create_kitti_infos FILE`, which is `pcdet prepare`."""

from pcdet.compat.dataset_template import SourceDataset as KittiDataset

__all__ = ["KittiDataset"]

if __name__ == "__main__":
    from pcdet.cli.prepare import main_of_openpcdet

    raise SystemExit(main_of_openpcdet("create_kitti_infos"))
