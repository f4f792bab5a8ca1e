"""Factors, hierarchy, exclusive terms, forced terms and weights together, against brute force."""

import itertools

import numpy as np
import optreg
import pandas as pd
import pytest
from brute_force import CRITERIA, ReferenceScorer, fit_all_subsets
from search_problems import (
    generate_factor_table,
)

PARENTS = {
    "a": [], "b": [], "twin": [], "g": [], "h": [],
    "a^2": ["a"], "a:b": ["a", "b"], "b:g": ["b", "g"], "g:h": ["g", "h"],
}  # fmt: skip


def build_block(data, term):
    """Contrasts that sum to zero, which under hierarchy span the same as any others."""
    parts = []
    for name in ["a", "a"] if term == "a^2" else term.split(":"):
        if name in "gh":
            indicators = pd.get_dummies(data[name]).to_numpy(float).T
            parts.append(indicators[:-1] - indicators[-1])
        else:
            parts.append([data[name].to_numpy()])
    return np.array([np.prod(choice, axis=0) for choice in itertools.product(*parts)]).T


@pytest.mark.parametrize("seed", range(40))
def test_search_with_all_constraints_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    data, names = generate_factor_table(rng), list(PARENTS)
    weights = rng.uniform(0.3, 3, len(data)) if seed % 3 else None
    hierarchy = seed % 4 != 3
    include = [str(rng.choice(["b", "g", "a:b"]))] if seed % 2 else []
    forced = {*include, *(p for term in include for p in PARENTS[term] if hierarchy)}
    exclusive_sets = [["a", "twin"], ["a^2", "b:g", "g:h"]]

    def is_admissible(fit):
        chosen = {names[term] for term in fit.terms}
        return (
            forced <= chosen
            and all(len(chosen & set(group)) < 2 for group in exclusive_sets)
            and not (hierarchy and any(set(PARENTS[term]) - chosen for term in chosen))
        )

    fits = fit_all_subsets([build_block(data, name) for name in names], data.y.to_numpy(), weights)
    for criterion in CRITERIA:
        result = optreg.search(
            data,
            formula=f"y ~ {' + '.join(names)}",
            criterion=criterion,
            top=3,
            weights=weights,
            include=include,
            at_most_one=exclusive_sets,
            hierarchy=hierarchy,
            variance=1,
        )
        assert result.proven
        found = [tuple(sorted(map(names.index, terms))) for terms in result.table.terms]
        scorer = ReferenceScorer(criterion, len(data), fits[0].rss, len(names), forced=len(forced))
        scorer.check_ranking(found, list(filter(is_admissible, fits)), 3, criterion == "rss")


@pytest.mark.parametrize("hierarchy", [True, False])
def test_search_is_invariant_to_the_names_of_levels(hierarchy):
    data = generate_factor_table(np.random.default_rng(0))
    renamed = data.assign(g=data.g.map({"p": "z", "q": "NA", "r": "m"}), h=~data.h)
    first, second = (
        optreg.search(d, "y", degree=2, hierarchy=hierarchy, top=20).table for d in (data, renamed)
    )
    pd.testing.assert_frame_equal(first, second)


def test_degree_orders_terms_and_takes_no_powers_of_factors():
    data = generate_factor_table(np.random.default_rng(0))
    model = optreg.fit(data, "y", predictors=["a", "b", "g"], degree=2)
    assert model.terms == ("a", "b", "g", "a^2", "a:b", "a:g", "b^2", "b:g")
