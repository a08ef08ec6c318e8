"""What every run records: gradients, weights and other state."""
