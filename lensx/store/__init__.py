"""The store: its schema, plan, writer and reader. Imports no torch."""
