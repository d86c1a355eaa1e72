"""The nuScenes benchmark."""
