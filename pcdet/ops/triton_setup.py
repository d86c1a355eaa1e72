"""What Triton needs of a machine, and what to do where that is missing.

pip installs no compiler, but Triton builds a small C module for its launches when it is first used. Containers often
lack what that takes.
"""

import importlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path


def start_triton(on_gpu: bool) -> None:
    """Imports the GPU kernels. With `on_gpu`, Triton also builds its C module, so that it fails here if it cannot."""
    importlib.import_module("ops_cuda")
    if on_gpu:
        importlib.import_module("triton").runtime.driver.active.get_current_target()


def fix_for(error: Exception) -> str:
    """What the user can do about an error of `start_triton`."""
    if sys.platform == "win32":
        return "install the release of triton-windows that suits your torch; Triton itself has none for Windows"
    if isinstance(error, ImportError):
        return "install torch's build for your GPU again, which brings the Triton that suits it"

    packages = []
    if not _has_c_compiler():
        packages.append("gcc")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        packages.append(f"python{sysconfig.get_python_version()}-dev")
    if packages:
        return f"Triton needs a C compiler and Python.h. On Debian or Ubuntu, run `apt install {' '.join(packages)}`"
    return "check that the GPU's driver and the C library's headers are installed, and that Triton's cache is writable"


def _has_c_compiler() -> bool:
    """Triton takes the one that `CC` names, and otherwise gcc or clang."""
    if "CC" in os.environ:
        return shutil.which(os.environ["CC"]) is not None
    return any(shutil.which(name) for name in ("gcc", "clang"))
