"""The MAP_TO_BEV slot: from sparse features to a dense bird's-eye map."""

from pcdet.models.map_to_bev import height_compression, pillar_scatter  # noqa: F401  (they register)
