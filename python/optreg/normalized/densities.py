"""Densities on [0, 1]: the built-in library, mixtures, and user-defined functions."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optreg import _core
from optreg._utils.arguments import validate_choice
from optreg._utils.arrays import Vector
from optreg.exceptions import DataError, Option
from optreg.normalized.moments import (
    Bounds,
    Indicators,
    as_bounds,
    as_numbers,
    as_probabilities,
    center_moments,
    compute_powers,
)

# A continuous distribution of either of SciPy's two interfaces, which share no base class.
type ScipyDistribution = Any

CELL_COUNT = 2048
MIXTURE_WEIGHTS = (0.25, 0.5, 0.75)
BETA_SHAPES = ((2, 1), (1, 2), (2, 2), (0.5, 0.5), (3, 1), (1, 3), (2, 5), (5, 2))

# Two-point Gauss quadrature in θ, where u = sin²(θ). The cells are narrowest at the ends, where a
# density g may have a pole, and the integrand g(u) sin(2θ) stays finite.
_ANGLES = np.linspace(0, np.pi / 2, CELL_COUNT + 1)
_GAUSS_ANGLES = (_ANGLES[:-1, None] + _ANGLES[1] * (0.5 + np.array([-1, 1]) / 12**0.5)).ravel()
_NODES, _WEIGHTS = np.sin(_GAUSS_ANGLES) ** 2, np.sin(2 * _GAUSS_ANGLES) * _ANGLES[1] / 2
CELL_EDGES = np.sin(_ANGLES) ** 2


def interpolate_linear(points: ArrayLike, knots: Vector, values: Vector) -> Vector:
    """Compute `numpy.interp` without its binary search, which would dominate a simulation."""
    return _core.interpolate_linear(np.ravel(points), knots, values).reshape(np.shape(points))[()]


@dataclass(frozen=True, eq=False)
class Density:
    """A probability density on [0, 1], from `density`, `mixture` or `library`.

    Attributes
    ----------
    name : str
        Its name in the results of `identify`.
    indicators : Indicators
        Its mean and central moments.

    Examples
    --------
    >>> import optreg
    >>> round(optreg.normalized.library()["beta(2,1)"].indicators.mean, 3)
    0.667
    """

    name: str
    node_values: Vector

    def pdf(self, u: ArrayLike) -> Vector:
        """Evaluate the density.

        Parameters
        ----------
        u : array-like
            The points. The density is 0 outside [0, 1].

        Returns
        -------
        numpy.ndarray
        """
        u = as_numbers("u", u)
        return np.asarray(interpolate_linear(u, _NODES, self.node_values) * ((u >= 0) & (u <= 1)))

    def cdf(self, u: ArrayLike) -> Vector:
        """Evaluate the cumulative distribution function.

        Parameters
        ----------
        u : array-like
            The points.

        Returns
        -------
        numpy.ndarray
        """
        return interpolate_linear(as_numbers("u", u), CELL_EDGES, self.cdf_table)

    def quantile(self, q: ArrayLike) -> Vector:
        """Evaluate the inverse of `cdf`.

        Parameters
        ----------
        q : array-like
            Probabilities from 0 to 1.

        Returns
        -------
        numpy.ndarray
        """
        return interpolate_linear(as_probabilities(q), *self.quantile_table)

    @cached_property
    def indicators(self) -> Indicators:
        raw_moments = (self.node_values * _WEIGHTS) @ compute_powers(_NODES)
        return Indicators(*center_moments(raw_moments).tolist())

    @cached_property
    def cdf_table(self) -> Vector:
        """The distribution function at `CELL_EDGES`."""
        sums = np.cumsum(self.node_values * _WEIGHTS)[1::2]
        return np.append(0, sums / sums[-1])

    @cached_property
    def quantile_table(self) -> tuple[Vector, Vector]:
        """Probabilities and their quantiles, without the empty cells at either end."""
        nonempty = np.flatnonzero(np.diff(self.cdf_table))
        support = slice(nonempty[0], nonempty[-1] + 2)
        return self.cdf_table[support], CELL_EDGES[support]

    def __repr__(self) -> str:
        return f"Density({self.name!r})"


def density(
    function: Callable[..., ArrayLike] | ScipyDistribution,
    bounds: Bounds | None = None,
    name: str | None = None,
) -> Density:
    """Define a density for `identify`, by rescaling a function to unit area on [0, 1].

    Parameters
    ----------
    function : callable or scipy.stats distribution
        A non-negative function of a number or of an array, or a continuous distribution.
    bounds : (lower, upper), optional
        The interval to map to [0, 1]. By default a distribution's support, or else (0, 1).
    name : str, optional
        The name of the density; by default that of `function`.

    Returns
    -------
    Density

    Raises
    ------
    DataError
        If the interval is infinite, or the function is negative, infinite or all zero on it.

    Examples
    --------
    >>> import optreg
    >>> import math
    >>> optreg.normalized.density(math.sin, (0, math.pi), "arch")
    Density('arch')
    """
    name = get_density_name(function) if name is None else str(name)
    support = get_support(function, name) if hasattr(function, "support") else (0.0, 1.0)
    lower, upper = (
        default if end is None else end
        for end, default in zip(as_bounds(bounds), support, strict=True)
    )
    if not -np.inf < lower < upper < np.inf:
        raise DataError(
            "invalid_bounds",
            t"The density {name!r} needs finite bounds. Pass {Option('bounds')} as (lower, upper).",
        )
    points = lower + (upper - lower) * _NODES
    values = _evaluate_function(getattr(function, "pdf", function), points, name)
    if not (is_valid := np.isfinite(values) & (values >= 0)).all():
        index = is_valid.argmin()
        raise DataError(
            "invalid_density",
            t"The density {name!r} is {values[index]:g} at {points[index]:g}. It must be finite "
            t"and non-negative between its bounds.",
        )
    if not values.any():
        raise DataError(
            "invalid_density",
            t"The density {name!r} is zero from {lower:g} to {upper:g}. Check {Option('bounds')}.",
        )
    values = values / values.max()
    return Density(name, values / (values @ _WEIGHTS))


def _evaluate_function(function: object, points: Vector, name: str) -> Vector:
    if not callable(function):
        raise DataError(
            "invalid_density",
            t"A density must be a function or a continuous distribution, not {function!r}.",
        )
    with np.errstate(all="ignore"):
        with suppress(TypeError, ValueError):
            return np.broadcast_to(np.asarray(function(points), dtype=float), points.shape)
        # A function written with `math` or with `if` takes only scalars.
        try:
            return np.asarray(np.vectorize(function, otypes=[float])(points))
        except (TypeError, ValueError, ArithmeticError) as error:
            raise DataError(
                "invalid_density", t"Cannot evaluate the density {name!r}: {error}."
            ) from error


def get_density_name(source: object) -> str:
    name = getattr(getattr(source, "dist", source), "name", None) or getattr(source, "__name__", "")
    return "custom" if name in ("", "<lambda>") else str(name)


def get_support(distribution: ScipyDistribution, name: str) -> tuple[float, float]:
    try:
        lower, upper = map(float, distribution.support())
    except TypeError:
        lower = upper = np.nan
    if not lower < upper or not hasattr(distribution, "pdf"):
        raise DataError(
            "invalid_density",
            t"The distribution {name!r} must be continuous and have valid shape parameters, as "
            t"scipy.stats.t(5) has.",
        )
    return lower, upper


def mixture(
    parts: Sequence[Density | str], weights: ArrayLike | None = None, name: str = ""
) -> Density:
    """Define a density as a weighted sum of others.

    Parameters
    ----------
    parts : sequence of Density or str
        The components, as densities or as names from `library`.
    weights : array-like, optional
        A non-negative weight for each component, rescaled to sum to 1. By default all are equal.
    name : str, optional
        The name of the density; by default its weights and components.

    Returns
    -------
    Density

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.mixture(["beta(2,5)", "beta(5,2)"], [3, 2])
    Density('0.6 beta(2,5) + 0.4 beta(5,2)')
    """
    known = library()
    components = [
        p if isinstance(p, Density) else known[validate_choice("density", p, known)] for p in parts
    ]
    w = np.ones(len(components)) if weights is None else as_numbers("weights", weights)
    if w.shape != (len(components),) or (w < 0).any() or not 0 < w.sum() < np.inf:
        raise DataError(
            "invalid_weights",
            t"{Option('weights')} needs a non-negative weight for each density, not {weights!r}.",
        )
    w = w / w.sum()
    name = name or " + ".join(f"{x:.3g} {part.name}" for x, part in zip(w, components, strict=True))
    return Density(name, w @ np.array([part.node_values for part in components]))


def list_mixtures(densities: Iterable[Density]) -> list[Density]:
    """Return the mixtures of two of the densities that differ from them and from each other."""
    singles = list(densities)
    pairs = (mixture(p, [w, 1 - w]) for p in combinations(singles, 2) for w in MIXTURE_WEIGHTS)
    distinct: dict[bytes, Density] = {}
    for member in (*singles, *pairs):
        distinct.setdefault(member.cdf(np.arange(1, 17) / 17).round(5).tobytes(), member)
    return [member for member in distinct.values() if member not in singles]


def library(mixtures: bool = False) -> dict[str, Density]:
    """Return the thirteen built-in bounded densities by name.

    Parameters
    ----------
    mixtures : bool, default False
        Add the mixtures of each pair, with the weights 1/4, 1/2 and 3/4.

    Returns
    -------
    dict of str to Density

    Examples
    --------
    >>> import optreg
    >>> list(optreg.normalized.library())[:3]
    ['uniform', 'beta(2,1)', 'beta(1,2)']
    """
    singles = _build_library()
    members = (*singles, *list_mixtures(singles)) if mixtures else singles
    return {member.name: member for member in members}


def _evaluate_beta_kernel(a: float, b: float, u: Vector) -> Vector:
    return u ** (a - 1) * (1 - u) ** (b - 1)


@cache
def _build_library() -> tuple[Density, ...]:
    functions: dict[str, Callable[[Vector], Vector]] = {
        "uniform": np.ones_like,
        **{f"beta({a},{b})": partial(_evaluate_beta_kernel, a, b) for a, b in BETA_SHAPES},
        "triangle": lambda u: np.minimum(u, 1 - u),
        "truncated normal": lambda u: np.exp(-18 * (u - 0.5) ** 2),
        "truncated exponential": lambda u: np.exp(-5 * u),
        "mirrored exponential": lambda u: np.exp(5 * u),
    }
    return tuple(density(function, name=name) for name, function in functions.items())
