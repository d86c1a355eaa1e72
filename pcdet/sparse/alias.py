"""Lets code that imports spconv run on `pcdet.sparse`, unedited."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType

from pcdet.errors import PcdetError
from pcdet.sparse.base import ConvAlgo

_VERSION = "2.3.8"  # the release whose names these are
# Each of spconv's modules, with the one of pcdet that has its names.
_STAND_INS = {
    "spconv.core": "pcdet.sparse",
    "spconv.pytorch": "pcdet.sparse",
    "spconv.pytorch.conv": "pcdet.sparse.conv",
    "spconv.pytorch.core": "pcdet.sparse",
    "spconv.pytorch.functional": "pcdet.sparse.functional",
    "spconv.pytorch.identity": "pcdet.sparse",
    "spconv.pytorch.modules": "pcdet.sparse.modules",
    "spconv.pytorch.ops": "pcdet.sparse",
    "spconv.pytorch.pool": "pcdet.sparse.pool",
    "spconv.pytorch.tables": "pcdet.sparse.tables",
    "spconv.pytorch.utils": "pcdet.sparse.utils",
}


def install_as_spconv() -> None:
    """Make `import spconv.pytorch` give `pcdet.sparse` in this process. Call it before the code that imports spconv.

    Raises:
        PcdetError: If the real spconv has been imported already, since layers of both would then meet in one model.
    """
    if "spconv" in sys.modules:
        if sys.modules.get("spconv.pytorch") is sys.modules["pcdet.sparse"]:
            return
        raise PcdetError("spconv has been imported already", fix="call install_as_spconv() before any import of it")

    modules = {name: importlib.import_module(stand_in) for name, stand_in in _STAND_INS.items()}
    modules["spconv.constants"] = _empty_package("spconv.constants")  # for spconv's switches, which have no effect
    package = _empty_package("spconv")
    vars(package).update(__version__=_VERSION, ConvAlgo=ConvAlgo)
    sys.modules["spconv"] = package
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module
        setattr(sys.modules[parent], child, module)


def _empty_package(name: str) -> ModuleType:
    return importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader=None, is_package=True))
