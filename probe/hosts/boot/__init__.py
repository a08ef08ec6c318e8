"""The one folder that is put on the user's PYTHONPATH."""
