"""The choice of a command, and the exit status. `optreg --help` imports nothing else."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence

import optreg

EXIT_BAD_INPUT, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 130, 141
COMMAND_DESCRIPTIONS = {
    "search": "find the provably best subsets of terms",
    "compare-methods": "run several search methods on one table",
    "fit": "fit one model to the terms that you name",
    "diagnose": "fit one model by least squares, and check its assumptions",
    "adapt": "check the assumptions, remedy what fails, and measure the accuracy",
    "predict": "predict new rows from a saved model",
    "compare-models": "put saved models side by side",
    "implicit": "fit a relation among variables that are all measured with error",
    "identify": "find the distribution of a column",
    "change-points": "find where a series changes its level, spread or shape",
    "init": "write a starter scenario for a table",
    "run": "carry out the analysis in a scenario file",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. A bad option raises `SystemExit(2)`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    name = _parse_command_name(arguments[:1])
    # These load NumPy and pandas, which the list of commands does not need.
    from optreg.cli.commands import build_parser
    from optreg.cli.invocation import Invocation

    invocation = Invocation(build_parser(name, COMMAND_DESCRIPTIONS[name]), arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        invocation.run_command()
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes standard output again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except optreg.OptregError as error:
        # An error in a scenario has a message for each key.
        invocation.print_messages(error.args, "Error: ")
        return EXIT_BAD_INPUT
    except (OSError, MemoryError) as error:
        invocation.print_messages([str(error) or "not enough memory"], "Error: ")
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        invocation.print_messages(["Interrupted."])
        return EXIT_INTERRUPTED
    return 0


def launch() -> int:
    """Run `main` in a process of its own.

    Most objects come from imports and live until exit. Scanning them for garbage, as they are
    created and again at exit, would take a quarter of the time of a short command.
    """
    gc.set_threshold(50_000)
    try:
        return main()
    finally:
        gc.freeze()


def _parse_command_name(arguments: Sequence[str]) -> str:
    """Exits after --help or --version, or if the first argument is not a command."""
    parser = argparse.ArgumentParser(
        prog="optreg",
        description="Regression that forecasts well and can be defended.",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"optreg {optreg.__version__}")
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", dest="name", required=True
    )
    for name, description in COMMAND_DESCRIPTIONS.items():
        commands.add_parser(name, help=description)
    return str(parser.parse_args(arguments).name)
