"""Runs a program that names CUDA on a machine without it."""
