"""Words and prints reports, for people and for programs."""
