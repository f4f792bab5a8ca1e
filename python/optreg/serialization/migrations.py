"""Upgrades of decoded JSON from each earlier format to the next.

A step spells out the keys and the sentences of its own format, which never change.
"""

from collections.abc import Callable
from typing import Any

from optreg.serialization.schema import FORMAT_VERSION, UNKNOWN_CODE

type JsonObject = dict[str, Any]


def migrate(fit: JsonObject, kind: str, format_version: int) -> None:
    """Bring the `fit` object of a file up to the current format, in place."""
    for version in range(format_version, FORMAT_VERSION):
        MIGRATIONS[version](fit, kind)


def _migrate_format_1(fit: JsonObject, kind: str) -> None:
    if kind == "implicit":
        fit["notes"] = _add_codes(fit["notes"])
        return
    for model in fit["models"] if kind == "several" else [fit]:
        # Format 1 records these two facts only in text. Only `adapt` could fit Bayesian ridge.
        model["penalty_tuned"] = any("The penalty was chosen" in text for text in model["remarks"])
        is_bayesian = model["estimator"] in ("bayes", "robust_bayes")
        model["adapted"] = is_bayesian or "optreg.adapt(" in (model["call"] or "")
        model["notes"], model["remarks"] = _add_codes(model["notes"]), _add_codes(model["remarks"])
        variance = model["error_law"].get("variance")
        for spec in [model["blueprint"], *([variance["blueprint"]] if variance else [])]:
            for term in spec["terms"]:
                term["aliased"] = [0] if term.pop("omits_first_cell", False) else []


def _add_codes(texts: list[str]) -> list[JsonObject]:
    return [{"code": UNKNOWN_CODE, "text": text} for text in texts]


# By the version that each step upgrades from.
MIGRATIONS: dict[int, Callable[[JsonObject, str], None]] = {1: _migrate_format_1}
