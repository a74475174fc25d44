"""Store in, lazy table out; and figures. Imports no torch."""
