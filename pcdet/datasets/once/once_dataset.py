"""OpenPCDet's `python -m pcdet.datasets.once.once_dataset`, which is `pcdet prepare`."""

from pcdet.compat.dataset_template import SourceDataset as ONCEDataset

__all__ = ["ONCEDataset"]

if __name__ == "__main__":
    from pcdet.cli.prepare import main_of_openpcdet

    raise SystemExit(main_of_openpcdet("create_once_infos"))
