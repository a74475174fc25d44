"""`lensx bench`: lensx, its peers and the bare matmul, timed in one run with no download."""
