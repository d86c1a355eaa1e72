"""Box coders, target assigners and losses."""
