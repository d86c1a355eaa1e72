"""Imports the files and packages of `--plugin`, which register classes that a config can name."""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path

from pcdet.errors import ConfigError


def load_plugin(path: str | Path) -> None:
    """Import a Python file or package, so that the classes it registers can be named in a config.

    This is what `--plugin` does. A file may import its neighbours, by their names or relatively: its folder is appended
    to `sys.path`, and so is the one above a package. A second call does nothing.

    Args:
        path: A `.py` file, or a folder with an `__init__.py`. No other module may have its name.

    Raises:
        ConfigError: If there is no such file, or it cannot be imported under its name, or lacks a part of itself.
    """
    file = Path(path).expanduser().resolve()
    if file.is_dir():
        file /= "__init__.py"
    if not file.is_file() or file.suffix != ".py":
        fix = "give --plugin the path of a .py file, or of a folder with an __init__.py"
        raise ConfigError("no such Python file or package", path=Path(path), fix=fix)

    top = _top_of_import(file)
    # An ordinary import, so that spawned loader workers find the same classes.
    for folder in (top.parent, file.parent):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    importlib.invalidate_caches()
    name = top.name.removesuffix(".py")
    if top not in _places_of_module(name):
        fix = "rename the file" if top == file else f"rename the folder {top}"
        if name == "pcdet":
            fix = "copy the fork's own files into a folder of yours, as docs/porting-a-fork.md shows"
        problem = f"the plugin cannot be imported as {name!r}, which is taken or not a module name"
        raise ConfigError(problem, path=file, fix=fix)
    parts = file.with_suffix("").relative_to(top.parent).parts
    try:
        importlib.import_module(".".join(parts).removesuffix(".__init__"))
    except ImportError as error:
        is_within_the_plugin = top != file and (error.name or name).partition(".")[0] == name
        if not is_within_the_plugin:
            raise
        fix = "if that is one of OpenPCDet's modules, make its import absolute, as docs/porting-a-fork.md shows"
        raise ConfigError(f"an import within the plugin fails: {error}", path=file, fix=fix) from error


def _top_of_import(file: Path) -> Path:
    """The file itself, or if it is part of a package that it imports from, the outermost folder of that."""
    statements = ast.walk(ast.parse(file.read_bytes(), file))
    levels = max((node.level for node in statements if isinstance(node, ast.ImportFrom)), default=0)
    if file.name == "__init__.py":
        levels = max(1, levels)
    if not levels:
        return file
    top = file.parents[min(levels, len(file.parents)) - 1]
    while top != top.parent and (top.parent / "__init__.py").is_file():
        top = top.parent
    return top


def _places_of_module(name: str) -> list[Path]:
    """The file or the folders that `import name` would use, for a top-level module."""
    spec = None if "." in name or not name else importlib.util.find_spec(name)
    if spec is None:
        return []
    return [Path(place).resolve() for place in spec.submodule_search_locations or [spec.origin or ""]]
