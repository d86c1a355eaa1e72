"""OpenPCDet's way to a config: one global object that functions fill."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from easydict import EasyDict

from pcdet.config.loading import load_config, merge
from pcdet.config.overrides import apply_override
from pcdet.config.paths import SHIPPED_ROOT
from pcdet.config.yaml_format import plain
from pcdet.errors import ConfigError


def _root_folder() -> Path:
    """The checkout, or for an installed wheel the working directory."""
    if (SHIPPED_ROOT / "tools").is_dir():
        return SHIPPED_ROOT
    return Path.cwd()


cfg = EasyDict(ROOT_DIR=_root_folder(), LOCAL_RANK=0)
"""The global config of OpenPCDet's scripts. It starts with `ROOT_DIR` and `LOCAL_RANK`. pcdet itself never reads it."""


def cfg_from_yaml_file(cfg_file: str | Path, config: EasyDict) -> EasyDict:
    """Load a config file into an existing config.

    A block of the file replaces the one in `config` whole, so that a second model inherits nothing of the first.

    Args:
        cfg_file: A YAML file, as for `load_config`.
        config: What is filled in place, usually `cfg`.

    Returns:
        `config`.

    Raises:
        ConfigError: If the file or one of its bases is missing or malformed.
    """
    _replace_blocks(config, load_config(cfg_file))
    return config


def merge_new_config(config: EasyDict, new_config: Mapping[str, Any]) -> EasyDict:
    """Merge values into a config. Mappings merge key by key, and anything else is replaced whole.

    Args:
        config: What is changed in place.
        new_config: The values that take precedence.

    Returns:
        `config`.
    """
    _replace_blocks(config, merge(config, new_config))
    return config


def cfg_from_list(cfg_list: Sequence[Any], config: EasyDict) -> None:
    """Change single values, as `--set` does.

    Args:
        cfg_list: Dotted keys and their values in turn, such as `["OPTIMIZATION.LR", "0.001"]`.
        config: What is changed in place.

    Raises:
        ConfigError: If a key has no value, or does not fit the config.
    """
    if len(cfg_list) % 2:
        raise ConfigError(f"the list needs a value for each key: {list(cfg_list)}")
    for key, value in zip(cfg_list[::2], cfg_list[1::2], strict=True):
        changed = plain(config)
        path = apply_override(changed, key, str(value))
        top_key = path.partition(".")[0]
        _replace_blocks(config, {top_key: changed[top_key]})


def log_config_to_file(cfg: Mapping[str, Any], pre: str = "cfg", logger: logging.Logger | None = None) -> None:
    """Log every value of a config on a line of its own, after its dotted key.

    Args:
        cfg: The config.
        pre: What each key begins with.
        logger: Where the lines go. Without one they are printed.
    """
    for key, value in cfg.items():
        if isinstance(value, Mapping):
            log_config_to_file(value, f"{pre}.{key}", logger)
        elif logger:
            logger.info(f"{pre}.{key}: {value}")
        else:
            print(f"{pre}.{key}: {value}")


def _replace_blocks(config: EasyDict, blocks: Mapping[str, Any]) -> None:
    for key, value in EasyDict(blocks).items():
        config[key] = value
