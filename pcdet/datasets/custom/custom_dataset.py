"""OpenPCDet's `python -m pcdet.datasets.custom.custom_dataset create_custom_infos FILE`, which is `pcdet prepare`."""

from pcdet.compat.dataset_template import SourceDataset as CustomDataset

__all__ = ["CustomDataset"]

if __name__ == "__main__":
    from pcdet.cli.prepare import main_of_openpcdet

    raise SystemExit(main_of_openpcdet("create_custom_infos"))
