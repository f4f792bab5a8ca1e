"""The estimators. Each takes a design and returns its own subclass of `Model`."""
