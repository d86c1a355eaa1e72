"""OpenPCDet's import path for `pcdet.compat.spconv_utils`."""

from pcdet.compat.spconv_utils import find_all_spconv_keys, replace_feature, spconv

__all__ = ["find_all_spconv_keys", "replace_feature", "spconv"]
