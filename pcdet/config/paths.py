"""Finds the files and folders that a config names, whatever the working directory is."""

import os
from collections.abc import Iterable
from pathlib import Path

from pcdet.errors import ConfigError, DataError, nearest


def _find_shipped_root() -> Path:
    """The folder that holds the shipped `cfgs/`: the package in a wheel, and its parent in a checkout."""
    package = Path(__file__).resolve().parents[1]
    if (package / "cfgs").is_dir():
        return package
    return package.parent


SHIPPED_ROOT = _find_shipped_root()


def find_config(name: str | Path) -> Path:
    """Find a config file: in the working directory first, then among those that ship with pcdet."""
    for path in _candidates(name, [Path.cwd(), SHIPPED_ROOT, SHIPPED_ROOT / "cfgs"]):
        if path.is_file():
            return path.parent.resolve() / path.name

    shipped = [path.relative_to(SHIPPED_ROOT).as_posix() for path in SHIPPED_ROOT.glob("cfgs/*/*.yaml")]
    similar = nearest(str(name), shipped)
    fix = "give the path of a model's YAML file"
    if similar:
        fix = f"did you mean {similar}?"
    raise ConfigError("no such config file", path=Path(name), fix=fix)


def find_base(name: str, including: Path) -> Path:
    """Find the file that `including` names as its `_BASE_CONFIG_`.

    The folders beside and above `including` come first, so that another project's `cfgs/` keeps to itself.
    """
    candidates = _candidates(name, [*including.parents, Path.cwd(), SHIPPED_ROOT])
    for path in candidates:
        if path.is_file() and not path.samefile(including):
            return path
    problem = f"_BASE_CONFIG_ {name} was not found. Tried:{_one_per_line(candidates)}"
    raise ConfigError(problem, path=including, fix="give the path of another file, relative to this one")


def find_data_folder(name: str | Path, config_file: Path | None) -> Path:
    """Find `DATA_PATH`: in the working directory first, then in the config's folder and those above it."""
    folders = [Path.cwd()]
    if config_file:
        folders += config_file.parents
    candidates = _candidates(name, folders)
    # OpenPCDet's `../data/...` is meant from `tools/`, which need not exist here.
    candidates += [Path(os.path.normpath(path)) for path in _candidates(name, [Path.cwd() / "tools"])]

    for path in candidates:
        if path.is_dir():
            return path.resolve()
    raise DataError(
        f"the data folder {name} (DATA_CONFIG.DATA_PATH) was not found. Tried:{_one_per_line(candidates)}",
        path=config_file,
        fix="put the data there, or add: --set DATA_CONFIG.DATA_PATH /path/to/data",
    )


def _candidates(name: str | Path, folders: Iterable[Path]) -> list[Path]:
    """`name` in each of `folders`, without repeats. It may have been written on Windows."""
    path = Path(str(name).replace("\\", "/")).expanduser()
    return list(dict.fromkeys(folder / path for folder in folders))


def _one_per_line(paths: Iterable[Path]) -> str:
    distinct = dict.fromkeys(os.path.normpath(path) for path in paths)
    return "".join(f"\n    {path}" for path in distinct)
