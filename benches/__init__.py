"""Benchmarks of optreg against peer libraries: `python -m benches --help`."""
