"""Tells from a model's inner states whether what it said is true: LLM Factoscope and its rivals."""
