"""Label files, as labelling tools save them. KITTI's are in `kitti_labels`."""
