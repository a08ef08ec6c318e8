"""Launches runs under the probe, and reads what they leave."""
