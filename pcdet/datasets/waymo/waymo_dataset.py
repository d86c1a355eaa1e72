"""OpenPCDet's `python -m pcdet.datasets.waymo.waymo_dataset`, which is `pcdet prepare`."""

from pcdet.compat.dataset_template import SourceDataset as WaymoDataset

__all__ = ["WaymoDataset"]

if __name__ == "__main__":
    from pcdet.cli.prepare import main_of_openpcdet

    raise SystemExit(main_of_openpcdet("create_waymo_infos", "create_waymo_gt_database"))
