"""The arguments of `_core.search_subsets`, which reads their fields by name, or else by index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optreg.design.design import DesignArrays
from optreg.validation import Split


class SearchData(NamedTuple):
    # One for each response.
    samples: Sequence[DesignArrays]
    splits: Sequence[Split] = ()
    # If there are any, the test indices of `splits` refer to these.
    test_samples: Sequence[DesignArrays] = ()
    # If the sample is compressed, the row count and the sum of log weights of the original.
    row_summary: tuple[int, float] | None = None

    def align_arrays(self) -> SearchData:
        """Copy misaligned arrays: one that came over a network may start at any byte."""

        def align(fields: Any) -> Any:
            return fields._make(
                field.copy() if isinstance(field, np.ndarray) and not field.flags.aligned else field
                for field in fields
            )

        samples, test_samples = [*map(align, self.samples)], [*map(align, self.test_samples)]
        return SearchData(samples, [*map(align, self.splits)], test_samples, self.row_summary)


class TermConstraints(NamedTuple):
    width: int = 1
    forced: bool = False
    parents: Sequence[int] = ()
    exclusive_terms: Sequence[int] = ()


class MethodSettings(NamedTuple):
    name: str
    seed: int = 0
    depth: int = 3
    starts_from_full_model: bool = False
    # p_enter, p_remove and the secondary criteria.
    f_tests: tuple[float, float, list[str]] | None = None


class Resources(NamedTuple):
    threads: int
    # An upper estimate. The core starts no thread for a search that is surely brief.
    operation_count: int = 2**62


@dataclass(frozen=True)
class CoreRequest:
    terms: list[TermConstraints]
    method: MethodSettings
    criterion: str
    top: int
    per_size: bool
    min_terms: int
    max_terms: int
    # The maximum rank of a model's columns, without the intercept.
    max_columns: int
    variance: float | None

    @property
    def core_criterion(self) -> str:
        """The name under which the core computes `criterion`."""
        return self.criterion
