"""The search against brute force, on 2,400 seeded problems of eight kinds, most degenerate."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import optreg
import pytest
from brute_force import CRITERIA, ReferenceScorer, fit_all_subsets
from optreg import _core
from search_problems import (
    KINDS,
    generate_problem,
)

SEEDS = int(os.environ.get("OPTREG_TEST_SEEDS", "300"))


def check_search(kind, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    x, y = generate_problem(kind, rng)
    n, count = x.shape
    intercept = kind == "offsets" or bool(rng.random() < 0.8)
    weights = rng.uniform(0.2, 5, n) if rng.random() < 0.3 else None
    fits = fit_all_subsets(list(x.T), y, weights, intercept)

    # The search gets the same problem in other units, and with other origins.
    shifts = np.zeros(count + 1)
    if kind == "offsets" or (kind == "perfect" and intercept):
        shifts = 10.0 ** rng.integers(0, 9, count + 1)
    units = 10.0 ** rng.integers(-8, 10, count + 1)
    rescaled = (np.column_stack([x, y]) + shifts) * units

    for criterion in [CRITERIA[seed % 10], "press"]:
        top, per_size = int(rng.integers(1, 5)), criterion == "rss" or bool(rng.random() < 0.3)
        forced = [int(rng.integers(count))] if kind != "leverage" and rng.random() < 0.2 else []
        min_terms, max_terms = int(rng.random() < 0.2), int(rng.integers(2, count + 3))
        allowed = [
            f
            for f in fits
            if min_terms <= len(f.terms) <= max_terms and set(forced) <= set(f.terms)
        ]
        scorer = ReferenceScorer(criterion, n, fits[0].rss, count, intercept, len(forced))
        if not scorer.rank_fits(allowed, top, per_size):
            continue
        result = optreg.search(
            rescaled[:, :-1],
            rescaled[:, -1],
            criterion=criterion,
            top=top,
            per_size=per_size,
            min_terms=min_terms,
            max_terms=max_terms,
            include=[f"x{term + 1}" for term in forced],
            weights=weights,
            intercept=intercept,
            variance=units[-1] ** 2,
        )
        assert result.proven
        found = [tuple(int(name[1:]) - 1 for name in terms) for terms in result.table.terms]
        is_ill_conditioned = kind in ("near", "powers", "offsets", "perfect")
        scorer.check_ranking(
            found, allowed, top, per_size, tolerance=1e-4 if is_ill_conditioned else 1e-8
        )


@pytest.mark.parametrize("kind", KINDS)
def test_search_equals_brute_force(kind):
    for seed in range(SEEDS):
        try:
            check_search(kind, seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("criterion", ["rss", "aic", "press"])
def test_search_is_exact_where_every_bound_applies(criterion):
    rng = np.random.default_rng(5)
    x = rng.normal(size=(90, 13))
    y = x[:, :4] @ [0.3, 0.2, 0.2, 0.1] + rng.normal(size=90)
    fits = fit_all_subsets(list(x.T), y)
    result = optreg.search(x, y, criterion=criterion, top=3)
    found = [tuple(int(name[1:]) - 1 for name in terms) for terms in result.table.terms]
    ReferenceScorer(criterion, 90, fits[0].rss, 13).check_ranking(
        found, fits, 3, criterion == "rss"
    )


@pytest.mark.parametrize("name", _core.INSTRUCTION_SETS[1:])
def test_search_is_exact_with_every_instruction_set(name):
    program = f"""
import test_exactness as t
assert t._core.INSTRUCTION_SET == {name!r}
for kind in t.KINDS:
    for seed in range(20):
        t.check_search(kind, seed)
for criterion in ["rss", "aic", "press"]:
    t.test_search_is_exact_where_every_bound_applies(criterion)
"""
    environment = {**os.environ, "OPTREG_SIMD": name, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", program], env=environment, cwd=Path(__file__).parent, check=True
    )
