"""The benchmark of Waymo: its metric, its files, and the scorer that applies them."""
