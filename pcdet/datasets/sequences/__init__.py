"""What all data sets of recordings share: poses and times, merged scans, velocities, and one kind of index."""
