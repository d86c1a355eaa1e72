"""`spconv`, for modules that were written against it. The name stands for `pcdet.sparse`."""

from torch import Tensor, nn

from pcdet import sparse as spconv

__all__ = ["find_all_spconv_keys", "replace_feature", "spconv"]


def replace_feature(out: spconv.SparseConvTensor, new_features: Tensor) -> spconv.SparseConvTensor:
    """Give a sparse tensor other features.

    Args:
        out: The sparse tensor, which is left as it is.
        new_features: `[N, C]`, with one row for each of its active sites.

    Returns:
        A sparse tensor with the same coordinates.
    """
    return out.replace_feature(new_features)


def find_all_spconv_keys(model: nn.Module, prefix: str = "") -> set[str]:
    """List the keys of the sparse convolutions' weights in a model's `state_dict`.

    Args:
        model: Any module.
        prefix: The module's own name within a larger one.

    Returns:
        The keys.
    """
    layers = (name for name, layer in model.named_modules(prefix=prefix) if isinstance(layer, spconv.SparseConvolution))
    return {f"{name}.weight" for name in layers if name != prefix}
