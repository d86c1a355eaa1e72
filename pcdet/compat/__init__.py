"""Everything that exists for OpenPCDet's sake: its helper functions, and adapters for its data sets and modules.

OpenPCDet's own import paths, such as `pcdet.utils.box_utils`, only re-export what is here.
"""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_names(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Make the `__getattr__` of a package that offers some of OpenPCDet's names.

    The adapters are built on pcdet's packages, so those cannot import them while they load.

    Args:
        package: The package's name.
        modules: For each name, the module of `pcdet.compat` that defines it.
    """

    def look_up(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{modules[name]}")
        return getattr(module, name)

    return look_up
