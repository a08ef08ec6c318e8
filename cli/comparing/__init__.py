"""Shows how two configurations compare."""
