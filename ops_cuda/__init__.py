"""GPU kernels and their launchers. There are none yet: on a GPU every operator runs as plain torch."""
