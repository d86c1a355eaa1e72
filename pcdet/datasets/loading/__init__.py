"""From a source's frames to batches, in this process or in workers."""
