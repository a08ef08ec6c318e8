"""A tensor that an operation saved is written to before backward reads it."""
