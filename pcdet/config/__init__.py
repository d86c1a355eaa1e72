"""Config files: loading, merging, overrides, validation and registries."""

from pcdet.config.global_config import cfg, cfg_from_list, cfg_from_yaml_file, log_config_to_file, merge_new_config
from pcdet.config.loading import load_config
from pcdet.config.registry import load_plugin
from pcdet.config.settings import Settings

__all__ = [
    "Settings",
    "cfg",
    "cfg_from_list",
    "cfg_from_yaml_file",
    "load_config",
    "load_plugin",
    "log_config_to_file",
    "merge_new_config",
]
