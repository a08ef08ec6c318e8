"""Finds the operation at which two traced steps part."""
