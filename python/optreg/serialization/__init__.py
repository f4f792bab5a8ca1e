"""Results as JSON: saved fits, which hold no code, and the records of `--json` and scenarios."""
