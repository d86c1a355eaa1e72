"""Finds the files and folders that a config names, whatever the working directory is."""

import os
from collections.abc import Iterable
from pathlib import Path

from pcdet.errors import ConfigError, DataError, nearest

_PACKAGE = Path(__file__).resolve().parents[1]
# The folder that holds the shipped `cfgs/`: the package in a wheel, its parent in a checkout.
SHIPPED_ROOT = _PACKAGE if (_PACKAGE / "cfgs").is_dir() else _PACKAGE.parent


def _candidates(name: str | Path, folders: Iterable[Path]) -> list[Path]:
    path = Path(str(name).replace("\\", "/")).expanduser()
    return list(dict.fromkeys(folder / path for folder in folders))


def _listed(paths: Iterable[Path]) -> str:
    return "".join(f"\n    {path}" for path in dict.fromkeys(os.path.normpath(path) for path in paths))


def find_config(name: str | Path) -> Path:
    """The working directory first, then the configs that ship with pcdet."""
    for path in _candidates(name, [Path.cwd(), SHIPPED_ROOT, SHIPPED_ROOT / "cfgs"]):
        if path.is_file():
            return path.parent.resolve() / path.name
    shipped = [path.relative_to(SHIPPED_ROOT).as_posix() for path in SHIPPED_ROOT.glob("cfgs/*/*.yaml")]
    similar = nearest(str(name), shipped)
    fix = f"did you mean {similar}?" if similar else "give the path of a model's YAML file"
    raise ConfigError("no such config file", path=Path(name), fix=fix)


def find_base(name: str, including: Path) -> Path:
    """Beside the including file or above it first, so that another project's `cfgs/` keeps to itself."""
    tried = _candidates(name, [*including.parents, Path.cwd(), SHIPPED_ROOT])
    for path in tried:
        if path.is_file() and not path.samefile(including):
            return path
    problem = f"_BASE_CONFIG_ {name} was not found. Tried:{_listed(tried)}"
    raise ConfigError(problem, path=including, fix="give the path of another file, relative to this one")


def find_data_folder(name: str | Path, config_file: Path | None) -> Path:
    """The working directory first, then the config's folder and those above it."""
    tried = _candidates(name, [Path.cwd(), *(config_file.parents if config_file else ())])
    # OpenPCDet's `../data/...` is meant from `tools/`, which need not exist here.
    tried += [Path(os.path.normpath(path)) for path in _candidates(name, [Path.cwd() / "tools"])]
    for path in tried:
        if path.is_dir():
            return path.resolve()
    raise DataError(
        f"the data folder {name} (DATA_CONFIG.DATA_PATH) was not found. Tried:{_listed(tried)}",
        path=config_file,
        fix="put the data there, or add: --set DATA_CONFIG.DATA_PATH /path/to/data",
    )
