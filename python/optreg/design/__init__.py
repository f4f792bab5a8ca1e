"""A table becomes matrices, and new rows become the same matrices."""
