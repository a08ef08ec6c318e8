"""What the HTML pages of `map` and `compare` share."""
