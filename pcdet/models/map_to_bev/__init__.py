"""From sparse features to a dense bird's-eye map."""

from pcdet.models.map_to_bev import height_compression, pillar_scatter  # noqa: F401
