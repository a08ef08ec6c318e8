"""What a run has done so far. Each family looks for its faults in this."""
