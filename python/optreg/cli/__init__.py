"""The command line: adapters over the public functions, whose keywords are its options."""

from optreg.cli.entry_point import launch, main

__all__ = ["launch", "main"]
