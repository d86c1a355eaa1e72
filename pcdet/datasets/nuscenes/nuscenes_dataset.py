"""OpenPCDet's `python -m pcdet.datasets.nuscenes.nuscenes_dataset --cfg_file FILE`, which is `pcdet prepare`."""

from pcdet.compat.dataset_template import SourceDataset as NuScenesDataset

__all__ = ["NuScenesDataset"]

if __name__ == "__main__":
    from pcdet.cli.prepare import main_of_openpcdet

    raise SystemExit(main_of_openpcdet("create_nuscenes_infos"))
