"""Regression that forecasts well and can be defended.

Every name loads on first use, so that importing the package costs next to nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optreg.errors import DataError, OptregError, OptregWarning, SearchInterrupted

if TYPE_CHECKING:
    from optreg import implicit as implicit
    from optreg import normalized as normalized
    from optreg.adaptive import AdaptiveRun as AdaptiveRun
    from optreg.adaptive import adapt as adapt
    from optreg.diagnostics import Checks as Checks
    from optreg.diagnostics import diagnose as diagnose
    from optreg.models import Model as Model
    from optreg.models import MultiResponse as MultiResponse
    from optreg.models import fit as fit
    from optreg.reports.comparison import ModelComparison as ModelComparison
    from optreg.reports.comparison import compare_models as compare_models
    from optreg.reports.document import report as report
    from optreg.reports.exports import export_table as export_table
    from optreg.scenarios import BatchRun as BatchRun
    from optreg.scenarios import ScenarioRun as ScenarioRun
    from optreg.scenarios import check_scenario as check_scenario
    from optreg.scenarios import run_scenario as run_scenario
    from optreg.selection import SearchResult as SearchResult
    from optreg.selection import search as search
    from optreg.selection.comparison import compare_methods as compare_methods
    from optreg.storage import load as load
    from optreg.tables.files import TableFile as TableFile
    from optreg.tables.files import read_chunks as read_chunks
    from optreg.tables.files import read_table as read_table
    from optreg.tables.files import sheet_names as sheet_names

_HOMES = {
    "AdaptiveRun": "adaptive",
    "BatchRun": "scenarios",
    "Checks": "diagnostics",
    "Model": "models",
    "ModelComparison": "reports.comparison",
    "MultiResponse": "models",
    "ScenarioRun": "scenarios",
    "SearchResult": "selection",
    "adapt": "adaptive",
    "check_scenario": "scenarios",
    "diagnose": "diagnostics",
    "compare_methods": "selection.comparison",
    "compare_models": "reports.comparison",
    "export_table": "reports.exports",
    "TableFile": "tables.files",
    "fit": "models",
    "load": "storage",
    "read_chunks": "tables.files",
    "read_table": "tables.files",
    "report": "reports.document",
    "run_scenario": "scenarios",
    "search": "selection",
    "sheet_names": "tables.files",
}
_PACKAGES = ["implicit", "normalized"]

__all__ = ["DataError", "OptregError", "OptregWarning", "SearchInterrupted"]
__all__ += [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("optreg._core").VERSION
    if name in _PACKAGES:
        return import_module(f"optreg.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'optreg' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"optreg.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
