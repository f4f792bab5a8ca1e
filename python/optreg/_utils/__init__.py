"""Argument checks, formatting, threads and files: what every package needs."""
