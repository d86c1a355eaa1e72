"""Files: scans, KITTI's text formats, restricted pickles, checkpoints and atomic writes."""
