"""What a run records so that it can be held against another configuration."""
