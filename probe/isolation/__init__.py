"""Makes a run repeatable, runs it on patched sources, and keeps it off the user's files."""
