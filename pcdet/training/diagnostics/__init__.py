"""What a run records about itself: its heartbeat, incidents and curves, and the replay of an incident."""
