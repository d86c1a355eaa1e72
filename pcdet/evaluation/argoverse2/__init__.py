"""The benchmark of Argoverse 2: its metric, its files, and the scorer that applies them."""
