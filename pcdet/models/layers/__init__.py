"""Building blocks that several components share, and the CPU's shortcut over empty map cells."""
