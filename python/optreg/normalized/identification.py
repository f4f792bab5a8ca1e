"""`identify`: the densities that are consistent with a sample."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from optreg._utils.arguments import (
    RandomState,
    create_generator,
    validate_bool,
    validate_choice,
    validate_integer,
    validate_number,
)
from optreg._utils.arrays import Vector
from optreg._utils.formatting import format_count, format_list, format_value
from optreg._utils.provenance import record_provenance
from optreg.exceptions import DataError, Message, Option
from optreg.normalized.densities import (
    Density,
    ScipyDistribution,
    density,
    get_density_name,
    get_support,
    library,
    list_mixtures,
)
from optreg.normalized.families import (
    UNBOUNDED_FAMILIES,
    BoundedFamily,
    Family,
    SamplingScheme,
    ScipyFamily,
)
from optreg.normalized.goodness_of_fit import Distribution, GoodnessOfFitTest
from optreg.normalized.moments import (
    DEFAULT_DRAWS,
    MAX_DRAWS,
    MIN_SAMPLE_SIZE,
    Bounds,
    Indicators,
    Scaled,
    parse_sample,
    scale_series,
)
from optreg.normalized.series import Series, SeriesLike
from optreg.results import Heading, PlottableResult, Summary, SummaryTable

type DensityLike = str | Density | Callable[..., ArrayLike] | ScipyDistribution
type Densities = DensityLike | Iterable[DensityLike] | Mapping[str, DensityLike] | None

MAX_MIXTURE_COMPONENTS = 30
MAX_SUMMARY_ROWS = 20
QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)


@record_provenance("normalized.identify")
def identify(
    sample: SeriesLike,
    bounds: Bounds | str | None = None,
    *,
    column: str | None = None,
    densities: Densities = None,
    extra: Densities = None,
    mixtures: bool = False,
    corrected: bool = True,
    level: float = 0.05,
    draws: int = DEFAULT_DRAWS,
    random_state: RandomState = 0,
) -> Identification:
    """Find the density nearest to a sample, and all those that the sample does not reject.

    Parameters
    ----------
    sample : array-like, table or Model
        At least five independent values. For a model, its weighted residuals.
    bounds : (lower, upper), optional
        The known ends of the support; either may be None. A string is taken as `column`.
    column : str, optional
        The column to use, if the table has several numeric ones.
    densities : list or dict, optional
        The densities to compare, in place of the built-in ones. Each is a name, a function on
        [0, 1], a SciPy distribution or a `Density`. The keys of a dict rename them.
    extra : list or dict, optional
        Further densities to compare, in the same forms as `densities`.
    mixtures : bool, default False
        Also compare the mixtures of each pair of bounded densities.
    corrected : bool, default True
        Allow for the support extending beyond the sample's extremes.
    level : float, default 0.05
        The significance level at which a density is rejected.
    draws : int, default 999
        The number of simulated samples for each p-value.
    random_state : int, numpy.random.Generator or None, default 0
        The seed of the simulation.

    Returns
    -------
    Identification

    Raises
    ------
    DataError
        If the sample is too short, constant or outside `bounds`, or a density cannot end at them.

    Examples
    --------
    >>> import optreg
    >>> result = optreg.normalized.identify([2, 3, 4, 5, 7, 12])
    >>> result.best.name, "normal" in result.plausible
    ('truncated exponential', True)
    """
    alpha = validate_number("level", level, 0, 1)
    draws = validate_integer("draws", draws, 1, MAX_DRAWS)
    if (draws + 1) * alpha < 1:
        raise DataError(
            "too_few_draws",
            t"With {Option('draws', draws)} no p-value can reach {Option('level', alpha)}. Raise "
            t"{Option('draws')} to at least {math.ceil(1 / alpha) - 1:,}, or raise the level.",
        )
    series, (lower, upper) = parse_sample(sample, bounds, column)
    series.validate(MIN_SAMPLE_SIZE, "Identifying a distribution")
    corrected = validate_bool("corrected", corrected)
    scheme = SamplingScheme(len(series), lower is not None, upper is not None, corrected)
    families = select_families(scheme, densities, extra, validate_bool("mixtures", mixtures))
    scaled = scale_series(series, (lower, upper))
    test = GoodnessOfFitTest(series.values, scaled, scheme, draws, create_generator(random_state))
    fits = sorted(test.rank_families(families), key=lambda fit: fit.p_value <= alpha)
    resolution = test.rounding.step * scaled.span if test.rounding else 0.0
    return Identification(series, scaled, test.indicators, fits, alpha, resolution)


def select_families(
    scheme: SamplingScheme,
    densities: Densities = None,
    extra: Densities = None,
    mixtures: bool = False,
) -> list[Family]:
    """Return the families to test. One that conflicts with the bounds raises only if requested."""
    built_in = {f.name: f for f in (*map(BoundedFamily, library().values()), *UNBOUNDED_FAMILIES)}
    requested = [*_parse_families(densities, built_in), *_parse_families(extra, built_in)]
    if incompatible := [f.name for f in requested if not _is_compatible(f, scheme)]:
        raise DataError(
            "incompatible_density",
            t"{format_list(incompatible)} cannot end at the bounds, which are {Option('bounds')} "
            t"or, with {Option('corrected', False)}, the sample's extremes. Omit the density or "
            t"the bounds, or truncate it with optreg.normalized.density(distribution, bounds).",
        )
    defaults = [f for f in built_in.values() if densities is None and _is_compatible(f, scheme)]
    families = list(dict.fromkeys([*defaults, *requested]))
    if not families:
        raise DataError(
            "no_densities", t"{Option('densities')} is empty. Name at least one, or omit it."
        )
    if mixtures:
        bounded = [family.density for family in families if isinstance(family, BoundedFamily)]
        if not 2 <= len(bounded) <= MAX_MIXTURE_COMPONENTS:
            raise DataError(
                "invalid_mixture_count",
                t"{Option('mixtures')} needs from 2 to {MAX_MIXTURE_COMPONENTS} bounded densities, "
                t"not {len(bounded)}.",
            )
        families += map(BoundedFamily, list_mixtures(bounded))
    return _deduplicate_names(families)


def _is_compatible(family: Family, scheme: SamplingScheme) -> bool:
    if scheme.both_known or not scheme.corrected:
        return isinstance(family, BoundedFamily)
    if scheme.lower_known:
        return family.has_lower_bound
    return family.has_upper_bound or not scheme.upper_known


def _parse_families(densities: Densities, built_in: Mapping[str, Family]) -> list[Family]:
    if densities is None:
        return []
    if isinstance(densities, Mapping):
        return [_rename_family(_parse_family(v, built_in), str(k)) for k, v in densities.items()]
    if isinstance(densities, Iterable) and not isinstance(densities, str):
        return [_parse_family(item, built_in) for item in densities]
    return [_parse_family(densities, built_in)]


def _parse_family(item: DensityLike, built_in: Mapping[str, Family]) -> Family:
    if isinstance(item, str):
        return built_in[validate_choice("density", item.casefold(), built_in)]
    if isinstance(item, Density):
        return BoundedFamily(item)
    if hasattr(item, "support"):
        support = get_support(item, name := get_density_name(item))
        if not np.isfinite(support).all():
            return ScipyFamily(name, item, support)
    return BoundedFamily(density(item))


def _rename_family(family: Family, name: str) -> Family:
    family = copy(family)
    family.name = name
    return family


def _deduplicate_names(families: list[Family]) -> list[Family]:
    by_name: dict[str, Family] = {}
    for family in families:
        name, suffix = family.name, 1
        while name in by_name:
            suffix += 1
            name = f"{family.name} {suffix}"
        by_name[name] = family if suffix == 1 else _rename_family(family, name)
    return list(by_name.values())


@dataclass(eq=False, repr=False)
class Identification(PlottableResult):
    """The result of `identify`.

    Attributes
    ----------
    best : Distribution
        The nearest plausible distribution, or the nearest of all if every one is rejected.
    plausible : tuple of str
        The confidence set: the names of the densities whose p-value exceeds `level`.
    distributions : list of Distribution
        Every fit: the plausible ones and then the rejected ones, each nearest first.
    table : pandas.DataFrame
        A row for each of `distributions`, with its distance, test, parameters and support.
    indicators : Indicators
        Those of the scaled sample, with its ties spread over their rounding step.
    resolution : float
        The rounding step that the ties imply, or 0 if there are none.
    n : int
        The number of values.
    level : float
        The significance level.
    notes : list of str
        Remarks on the data and the fit.

    Examples
    --------
    >>> import optreg
    >>> result = optreg.normalized.identify(optreg.load_example("thickness")[:26], draws=99)
    >>> round(result.quantile(0.5))
    50
    """

    series: Series
    scaled: Scaled
    indicators: Indicators
    distributions: list[Distribution]
    level: float
    resolution: float

    @property
    def n(self) -> int:
        return len(self.series)

    @property
    def best(self) -> Distribution:
        return self.distributions[0]

    @property
    def plausible(self) -> tuple[str, ...]:
        return tuple(fit.name for fit in self.distributions if fit.p_value > self.level)

    def distribution(self, name: str) -> Distribution:
        """Return one of the fitted distributions.

        Parameters
        ----------
        name : str
            A name from the `density` column of `table`.

        Returns
        -------
        Distribution
        """
        by_name = {fit.name: fit for fit in self.distributions}
        return by_name[validate_choice("density", name, by_name)]

    def pdf(self, x: ArrayLike) -> float | Vector:
        """Evaluate the density of `best`.

        Parameters
        ----------
        x : float or array-like
            Values in the units of the sample.

        Returns
        -------
        float or numpy.ndarray
        """
        return self.best.pdf(x)

    def cdf(self, x: ArrayLike) -> float | Vector:
        """Evaluate the cumulative distribution function of `best`.

        Parameters
        ----------
        x : float or array-like
            Values in the units of the sample.

        Returns
        -------
        float or numpy.ndarray
        """
        return self.best.cdf(x)

    def quantile(self, q: ArrayLike) -> float | Vector:
        """Evaluate the quantile function of `best`.

        Parameters
        ----------
        q : float or array-like
            Probabilities from 0 to 1.

        Returns
        -------
        float or numpy.ndarray
        """
        return self.best.quantile(q)

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = []
        for fit in self.distributions:
            test = fit.statistic, fit.statistic * math.sqrt(self.n), fit.p_value
            parameters = fit.location, fit.scale, fit.shape, *fit.support
            rows.append((fit.name, fit.distance, *test, fit.p_value > self.level, *parameters))
        names = ["density", "distance", "statistic", "lambda", "p_value", "plausible"]
        return pd.DataFrame(rows, columns=[*names, "location", "scale", "shape", "lower", "upper"])

    @property
    def notes(self) -> list[str]:
        notes = list(self.series.notes)
        if step := self.resolution:
            note = t"Tied values were taken as rounded to steps of {step:.3g}."
            notes.append(Message("rounded_values", note))
        if not self.plausible:
            note = (
                t"Every density is rejected, so even the nearest is only an approximation. Look "
                t"for outliers and change points, or try {Option('mixtures')} or your own density."
            )
            notes.append(Message("all_densities_rejected", note))
        return notes

    def _build_summary(self) -> Summary:
        fits, plausible_count = self.distributions, len(self.plausible)
        rows = []
        for fit in fits[:MAX_SUMMARY_ROWS]:
            statistics = format_value(fit.distance, 3), format_value(fit.statistic, 3)
            in_set = "yes" if fit.p_value > self.level else "no"
            rows.append((fit.name, *statistics, format_value(fit.p_value, 2), in_set))
        quantiles = np.array([fit.quantile(QUANTILES) for fit in fits[: max(plausible_count, 1)]])
        quantile_rows = [["nearest", *quantiles[0].tolist()]]
        if plausible_count > 1:
            quantile_rows.append(["lowest in the set", *quantiles.min(axis=0).tolist()])
            quantile_rows.append(["highest in the set", *quantiles.max(axis=0).tolist()])
        indicators = ", ".join(f"{name} {v:.4g}" for name, v in self.indicators._asdict().items())
        truncation = f" The first {len(rows)} are shown." if len(fits) > len(rows) else ""
        return [
            Heading(f"Distribution of {self.series.name}: {format_count(self.n, 'value')}"),
            f"Nearest is {self.best!r}.",
            f"Indicators: {indicators}.",
            f"The {100 * (1 - self.level):g}% set, which the sample cannot tell apart, holds "
            f"{plausible_count} of {len(fits)}.{truncation}",
            SummaryTable(["density", "distance", "D", "p_value", "in the set"], rows),
            SummaryTable(["quantile", *(f"{q:.0%}" for q in QUANTILES)], quantile_rows),
            *self.notes,
        ]
