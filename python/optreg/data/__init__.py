"""The table of observations, and its adapters for pandas, Arrow, dicts and arrays."""
