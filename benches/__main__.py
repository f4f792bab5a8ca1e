"""Time optreg and its peers in one run, and fail if their answers disagree."""

import argparse
import pkgutil
import warnings
from importlib import import_module

from benches import suites
from benches.tables import print_losses
from benches.timing import Config

SUITES = [suite.name for suite in pkgutil.iter_modules(suites.__path__)]
# The frontier takes 20 minutes, and the other exclusions measure statistical properties.
DEFAULT_SUITES = [name for name in SUITES if not name.endswith(("frontier", "_quality", "_null"))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", choices=SUITES, help="%(choices)s")
    parser.add_argument("--seed", type=int, default=101, help="the seed of the simulated inputs")
    parser.add_argument(
        "--quick", action="store_true", help="run small inputs once, only to check the answers"
    )
    arguments = parser.parse_args()
    config = Config(arguments.seed, arguments.quick)
    for name in arguments.suites or DEFAULT_SUITES:
        print(f"\n# {name}, seed {config.seed}", flush=True)
        # The peers warn about their own convergence and deprecations.
        with warnings.catch_warnings(action="ignore"):
            import_module(f"benches.suites.{name}").run_suite(config)
    if not config.quick:
        print_losses()


# Worker processes import this module too.
if __name__ == "__main__":
    main()
