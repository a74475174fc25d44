"""Fitting tuned lenses, and measuring them on held-out text."""
