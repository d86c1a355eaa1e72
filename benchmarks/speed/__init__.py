"""`make bench`: speed and memory on the CPU, each figure beside its bar."""
