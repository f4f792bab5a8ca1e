"""The fits and scores within `adapt`, against brute-force references."""

import numpy as np
import optreg
import pandas as pd
import pytest
from designs import build_design, create_builder
from optreg.adaptive import scoring
from optreg.adaptive.evaluator import CandidateEvaluator
from optreg.adaptive.problem import AdaptOptions, ModelConfiguration, Problem, TimeBudget
from optreg.estimators import bayesian_ridge
from optreg.estimators.bayesian_ridge import Prior
from scipy.optimize import minimize
from scipy.stats import norm


def test_fit_with_prior_gives_posterior_mean_at_hyperparameter_mode():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(30, 4)), rng.uniform(0.5, 2, 30)
    y, weights = 5 + 2 * x[:, 0] + rng.normal(size=30), weights / weights.mean()
    # The last two slopes share a variance, and are correlated.
    memberships, root = 2 * np.eye(3)[[0, 1, 2, 2]], np.eye(4)
    root[2:, 2:] += 0.4
    blocks = [(slice(2, 4), root[2:, 2:])]
    prior = Prior(np.ones(4), np.zeros(4), memberships, [0, 1, 2], np.full(3, 2.0), blocks)
    model, _, penalties = bayesian_ridge.fit_with_prior(
        build_design(x, y, weights=weights), prior, {}
    )

    def compute_slope_covariance(theta):
        return root * np.exp(memberships @ theta) @ root

    def compute_covariance(theta):
        # A vast variance stands for the intercept's flat prior.
        return np.diag(1 / weights) + x @ compute_slope_covariance(theta) @ x.T + 1e6

    def compute_loss(theta):
        squares = y @ np.linalg.solve(compute_covariance(theta), y)
        return (
            29 * np.log(squares) + np.linalg.slogdet(compute_covariance(theta))[1] + theta @ theta
        ) / 2

    theta = np.array(list(penalties.theta.values()))
    assert compute_loss(theta) < minimize(compute_loss, theta, method="Nelder-Mead").fun + 0.2
    precision, slope_prior = (
        np.linalg.inv(compute_covariance(theta)),
        compute_slope_covariance(theta),
    )
    assert model.estimate.slopes == pytest.approx(slope_prior @ x.T @ precision @ y, abs=1e-4)
    posterior = slope_prior - slope_prior @ x.T @ precision @ x @ slope_prior
    assert model.covariance.to_numpy()[1:, 1:] == pytest.approx(
        model.sigma**2 * posterior, abs=1e-5
    )
    held_out = precision @ y / precision.diagonal()
    assert model.observations.loo_residual.to_numpy() == pytest.approx(held_out, abs=1e-4)


@pytest.mark.parametrize("in_time", [False, True])
def test_compute_held_out_errors_matches_refitting(in_time):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)), columns=list("abcy"))
    units = np.arange(60) % 6
    times, groups = (units, None) if in_time else (None, units)
    builder = create_builder(data, "y")
    problem = Problem(AdaptOptions(), builder, builder.build(), times, groups)
    evaluator = CandidateEvaluator(problem, TimeBudget(None))
    errors = evaluator.evaluate_configuration(ModelConfiguration()).held_out_errors
    test = data[units == 3]
    refitted = optreg.fit(data[units < 3 if in_time else units != 3], "y").predict(test)
    assert errors[units == 3] == pytest.approx(test.y.to_numpy() - refitted, abs=1e-6)


def test_compute_mixture_rss_matches_maximum_likelihood():
    rng = np.random.default_rng(1)
    errors = rng.normal(size=300) * np.where(rng.random(300) < 0.15, 8, 1)

    def compute_loss(p):
        mixture = (1 - p[0]) * norm.pdf(errors, scale=p[1]) + p[0] * norm.pdf(errors, scale=p[2])
        return -np.log(mixture).sum()

    best = minimize(compute_loss, [0.15, 1, 8], bounds=[(0.01, 0.5), (0.1, 3), (3, 30)]).fun
    variance = scoring.compute_mixture_rss(errors**2) / 300
    assert 150 * (np.log(2 * np.pi * variance) + 1) == pytest.approx(best, abs=0.1)
