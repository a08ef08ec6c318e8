"""Words results in the program's own terms."""
