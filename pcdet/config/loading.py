"""Reads a config file, and merges the files that it builds on into it."""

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
    """Read a config file.

    Any block may name another file under `_BASE_CONFIG_`. It then starts from that file's content, and its own keys
    take precedence. The keys are not checked here, but when the model or the data set is built.

    Args:
        path: A YAML file. A relative path is looked for in the working directory, then among the shipped configs.
        overrides: Pairs of a dotted key and its value as text, such as `("OPTIMIZATION.LR", "1e-3")`. They are applied
            in order, as `--set` applies them.

    Returns:
        Nested dicts, whose keys can also be read as attributes.

    Raises:
        ConfigError: If a file is missing or malformed, or an override does not fit the config.
    """
    config = _ConfigReader().read(find_config(path), includers=())
    for key, text in overrides:
        apply_override(config, key, text)
    return EasyDict(config)


def merge(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `update` over `base`. Mappings merge key by key. Anything else, lists included, is replaced whole."""
    merged = dict(base)
    for key, value in update.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = merge(merged[key], value)
        else:
            merged[key] = value
    return merged


class _ConfigReader:
    """Reads one config and its bases, and counts the files."""

    def __init__(self) -> None:
        self._files_read = 0

    def read(self, path: Path, includers: tuple[Path, ...]) -> dict[str, Any]:
        """Read a file with its bases. `includers` are the files that led to it, the outermost first."""
        _check_no_circle(path, includers)
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise ConfigError(f"more than {MAX_FILES} base files", path=includers[0], fix="merge some of them")

        content = read_yaml(path)
        if not isinstance(content, dict):
            raise ConfigError("the file holds no `KEY: value` lines", path=path, fix="give a model's YAML file")
        return self._with_bases(content, (*includers, path))

    def _with_bases(self, value: Any, files: tuple[Path, ...]) -> Any:
        """Resolve every `_BASE_CONFIG_` in `value`, which is from the last of `files`."""
        if isinstance(value, list):
            return [self._with_bases(item, files) for item in value]
        if not isinstance(value, dict):
            return value

        block = {key: self._with_bases(item, files) for key, item in value.items() if key != BASE_KEY}
        if BASE_KEY not in value:
            return block

        base_name = value[BASE_KEY]
        if not isinstance(base_name, str):
            raise ConfigError(f"{BASE_KEY} is not a path", path=files[-1], fix="name one YAML file")
        base = self.read(find_base(base_name, files[-1]), includers=files)
        return merge(base, block)


def _check_no_circle(path: Path, includers: tuple[Path, ...]) -> None:
    if any(path.samefile(includer) for includer in includers):
        circle = " -> ".join(file.name for file in (*includers, path))
        problem = f"{BASE_KEY} goes in a circle: {circle}"
        raise ConfigError(problem, path=includers[-1], fix=f"remove {BASE_KEY} from one of these files")
