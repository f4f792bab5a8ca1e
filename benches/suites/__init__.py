"""Each module has `run_suite(config)`, which prints its tables."""
