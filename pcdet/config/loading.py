"""Reads a config file with its bases."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from easydict import EasyDict

from pcdet.config.overrides import apply_override
from pcdet.config.paths import find_base, find_config
from pcdet.config.yaml_format import read_yaml
from pcdet.errors import ConfigError

BASE_KEY = "_BASE_CONFIG_"
MAX_FILES = 64


def load_config(path: str | Path, overrides: Iterable[tuple[str, str]] = ()) -> EasyDict:
    """Read a YAML file, resolve every `_BASE_CONFIG_`, then apply `(key, text)` pairs as `--set` does."""
    config = _Reader().read(find_config(path), ())
    for key, text in overrides:
        apply_override(config, key, text)
    return EasyDict(config)


def merge(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key. Anything else, lists included, is replaced whole."""
    merged = dict(base)
    for key, value in update.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both else value
    return merged


class _Reader:
    def __init__(self) -> None:
        self._files_read = 0

    def read(self, path: Path, including: tuple[Path, ...]) -> dict[str, Any]:
        if any(path.samefile(other) for other in including):
            circle = " -> ".join(file.name for file in (*including, path))
            problem = f"{BASE_KEY} goes in a circle: {circle}"
            raise ConfigError(problem, path=including[-1], fix=f"remove {BASE_KEY} from one of these files")
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise ConfigError(f"more than {MAX_FILES} base files", path=including[0], fix="merge some of them")
        content = read_yaml(path)
        if not isinstance(content, dict):
            raise ConfigError("the file holds no `KEY: value` lines", path=path, fix="give a model's YAML file")
        return self._expand(content, (*including, path))

    def _expand(self, value: Any, files: tuple[Path, ...]) -> Any:
        if isinstance(value, list):
            return [self._expand(item, files) for item in value]
        if not isinstance(value, dict):
            return value
        own = {key: self._expand(item, files) for key, item in value.items() if key != BASE_KEY}
        if BASE_KEY not in value:
            return own
        if not isinstance(value[BASE_KEY], str):
            raise ConfigError(f"{BASE_KEY} is not a path", path=files[-1], fix="name one YAML file")
        return merge(self.read(find_base(value[BASE_KEY], files[-1]), files), own)
