"""Config files: loading, merging, overrides, validation and registries."""

from pcdet.config.loading import load_config
from pcdet.config.registry import load_plugin
from pcdet.config.settings import Settings

__all__ = ["Settings", "load_config", "load_plugin"]
