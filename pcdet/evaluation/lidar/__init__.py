"""A metric in the LiDAR frame, for data that has no benchmark of its own."""
