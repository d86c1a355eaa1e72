"""The KITTI 3D object benchmark: its metric, its scorer for a run, and its folders of result files."""
