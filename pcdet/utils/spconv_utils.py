"""OpenPCDet's import path for `pcdet.compat.spconv_utils`."""

from pcdet.compat.spconv_utils import replace_feature, spconv

__all__ = ["replace_feature", "spconv"]
