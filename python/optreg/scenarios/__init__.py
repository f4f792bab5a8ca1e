"""A whole analysis from a TOML file, on one sample or on a batch of them."""

from optreg.scenarios.analysis import ScenarioRun
from optreg.scenarios.batch_results import BatchRun
from optreg.scenarios.running import check_scenario, run_scenario

__all__ = ["BatchRun", "ScenarioRun", "check_scenario", "run_scenario"]
