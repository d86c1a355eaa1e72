"""Maps the names in a config to classes, and loads the plugin files that add more."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from pcdet.config.settings import Settings, parse_settings
from pcdet.errors import ConfigError, nearest

T = TypeVar("T")
C = TypeVar("C", bound=type)


class Registry(Generic[T]):
    """The classes that can fill one slot. Each declares its keys in a nested `Settings` class."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.classes: dict[str, Any] = {}

    def register(self, name: str | None = None) -> Callable[[C], C]:
        """A class decorator. The name defaults to the class's own."""

        def add(component: C) -> C:
            key = name or component.__name__
            if self.classes.setdefault(key, component) is not component:
                raise ConfigError(f"a {self.kind} named {key} exists already", fix="give yours another name")
            return component

        return add

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.classes

    def describe_unknown(self, name: object, where: str) -> str:
        known = sorted(self.classes)
        similar = nearest(str(name), known)
        hint = f"did you mean {similar}?" if similar else f"known: {', '.join(known) or 'none'}"
        return f"{where} is missing ({hint})" if name is None else f"{where}: no {self.kind} is named {name} ({hint})"

    def lookup(self, name: object, where: str) -> Any:
        if name not in self:
            raise ConfigError(self.describe_unknown(name, where), fix=UNKNOWN_NAME_FIX)
        return self.classes[str(name)]

    def build(self, block: Mapping[str, Any], where: str, *arguments: Any) -> T:
        """Construct the class that `block` names, from its checked settings and `arguments`."""
        component = self.lookup(block.get("NAME"), f"{where}.NAME")
        keys = {key: value for key, value in block.items() if key != "NAME"}
        return component(parse_settings(getattr(component, "Settings", Settings), keys, where), *arguments)


UNKNOWN_NAME_FIX = "use a known name, or register a class of your own in a file given with --plugin"


def load_plugin(path: str | Path) -> None:
    """Import a Python file, so that the classes it registers can be named in a config."""
    file = Path(path).expanduser().resolve()
    if not file.is_file() or file.suffix != ".py":
        raise ConfigError("no such Python file", path=Path(path), fix="give --plugin the path of a .py file")
    # An ordinary import, so that spawned loader workers find the same classes.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    importlib.invalidate_caches()
    found = None if "." in file.stem else importlib.util.find_spec(file.stem)
    if found is None or found.origin is None or Path(found.origin).resolve() != file:
        problem = f"the plugin cannot be imported as {file.stem!r}, which is taken or not a module name"
        raise ConfigError(problem, path=file, fix="rename the file")
    importlib.import_module(file.stem)
