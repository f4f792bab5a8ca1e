"""`python -m optreg`"""

from optreg.cli import launch

raise SystemExit(launch())
