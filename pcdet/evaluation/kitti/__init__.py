"""The KITTI benchmark."""
