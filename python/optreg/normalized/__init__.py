"""Distributions, change points and entropy, for samples too short for histograms."""

from optreg.normalized.densities import Density, density, library, mixture
from optreg.normalized.entropies import Band, Entropy, allowed_sd, entropy
from optreg.normalized.forecasting import Forecast, forecast
from optreg.normalized.goodness_of_fit import Distribution
from optreg.normalized.identification import Identification, identify
from optreg.normalized.moments import Indicators, Scaled, Similarity, indicators, scale, similarity
from optreg.normalized.monitoring import Monitor, monitor
from optreg.normalized.segmentation import ChangePoints, change_points

__all__ = [
    "Band",
    "ChangePoints",
    "Density",
    "Distribution",
    "Entropy",
    "Forecast",
    "Identification",
    "Indicators",
    "Monitor",
    "Scaled",
    "Similarity",
    "allowed_sd",
    "change_points",
    "density",
    "entropy",
    "forecast",
    "identify",
    "indicators",
    "library",
    "mixture",
    "monitor",
    "scale",
    "similarity",
]
