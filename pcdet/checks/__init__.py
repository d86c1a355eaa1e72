"""`pcdet check`, the pre-flight before training, and `pcdet doctor`."""
