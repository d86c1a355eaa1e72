"""OpenPCDet's way to a config: one global object that functions fill."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from easydict import EasyDict

from pcdet.config.loading import load_config, merge
from pcdet.config.overrides import apply_override
from pcdet.config.paths import SHIPPED_ROOT
from pcdet.config.yaml_format import plain
from pcdet.errors import ConfigError

cfg = EasyDict(ROOT_DIR=SHIPPED_ROOT if (SHIPPED_ROOT / "tools").is_dir() else Path.cwd(), LOCAL_RANK=0)


def cfg_from_yaml_file(cfg_file: str | Path, config: EasyDict) -> EasyDict:
    """A block of the file replaces the one in `config` whole, so that a second model inherits nothing of the first."""
    return _updated(config, load_config(cfg_file))


def merge_new_config(config: EasyDict, new_config: Mapping[str, Any]) -> EasyDict:
    return _updated(config, merge(config, new_config))


def cfg_from_list(cfg_list: Sequence[Any], config: EasyDict) -> None:
    """Keys and values in turn, as for `--set`."""
    if len(cfg_list) % 2:
        raise ConfigError(f"the list needs a value for each key: {list(cfg_list)}")
    for key, value in zip(cfg_list[::2], cfg_list[1::2], strict=True):
        changed = plain(config)
        top = apply_override(changed, key, str(value)).partition(".")[0]
        _updated(config, {top: changed[top]})


def log_config_to_file(cfg: Mapping[str, Any], pre: str = "cfg", logger: Any = None) -> None:
    for key, value in cfg.items():
        if isinstance(value, Mapping):
            log_config_to_file(value, f"{pre}.{key}", logger)
        else:
            (logger.info if logger else print)(f"{pre}.{key}: {value}")


def _updated(config: EasyDict, blocks: Mapping[str, Any]) -> EasyDict:
    for key, value in EasyDict(blocks).items():
        config[key] = value
    return config
