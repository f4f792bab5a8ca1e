"""Checks of the assumptions of least squares."""

from optreg.diagnostics.checks import Checks, diagnose

__all__ = ["Checks", "diagnose"]
