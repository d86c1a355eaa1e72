"""From a YAML file to checked settings.

`load_config` reads a file, merges its bases into it, and applies overrides. The result is nested dicts. Each block is
checked later, by the component that reads it, against that component's `Settings` class. A `NAME` in a block is looked
up in a registry, to which `load_plugin` adds a user's classes.
"""

from typing import TYPE_CHECKING

from pcdet.compat import lazy_names
from pcdet.config.loading import load_config
from pcdet.config.plugins import load_plugin
from pcdet.config.settings import Settings

if TYPE_CHECKING:
    from pcdet.compat.global_config import cfg
    from pcdet.compat.global_config import cfg_from_list as cfg_from_list
    from pcdet.compat.global_config import cfg_from_yaml_file as cfg_from_yaml_file
    from pcdet.compat.global_config import log_config_to_file as log_config_to_file
    from pcdet.compat.global_config import merge_new_config as merge_new_config
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "cfg": "global_config",
            "cfg_from_list": "global_config",
            "cfg_from_yaml_file": "global_config",
            "log_config_to_file": "global_config",
            "merge_new_config": "global_config",
        },
    )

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
