"""Runs models: loading, packing, the forward pass, and the jobs built on it."""
