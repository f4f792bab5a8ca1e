"""Searches among terms with aliased columns, against brute force with ranks by SVD."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optreg
import pandas as pd
import pytest
from brute_force import CRITERIA, ReferenceScorer, fit_admissible_subsets
from optreg.design.design import DesignArrays
from optreg.selection.criteria import find_unit_leverage_rows
from scipy import stats

TERM_NAMES = ["kind", "finish", "region", "district", "has_garage", "x", "kind:region"]
PARENTS = [[], [], [], [], [], [], [0, 2]]
FORMULA = f"y ~ {' + '.join(TERM_NAMES)}"
ROW_COUNT = 90


def generate_table(seed):
    """`kind` and `finish` share a level, `district` is nested in `region`, and a cell is empty."""
    rng = np.random.default_rng(seed)
    has_garage, district = rng.random(ROW_COUNT) < 0.7, rng.integers(0, 5, ROW_COUNT)
    kind = np.where(has_garage, rng.choice(["attached", "detached"], ROW_COUNT), "none")
    district[(kind == "attached") & (district == 4)] = 0
    table = pd.DataFrame(
        {
            "kind": kind,
            "finish": np.where(
                has_garage, rng.choice(["fine", "is_ill_conditioned"], ROW_COUNT), "none"
            ),
            "region": [f"r{level // 2}" for level in district],
            "district": [f"d{level}" for level in district],
            "has_garage": has_garage.astype(float),
            "x": rng.normal(size=ROW_COUNT),
        }
    )
    effects = [block @ rng.normal(size=block.shape[1]) for block in build_blocks(table)]
    return table.assign(y=sum(effects) + rng.normal(size=ROW_COUNT))


def build_blocks(table):
    blocks = [
        pd.get_dummies(table[[name]], drop_first=True).to_numpy(float) for name in TERM_NAMES[:-1]
    ]
    interaction = blocks[0][:, :, None] * blocks[2][:, None, :]
    return [*blocks, interaction.reshape(len(table), -1)]


def get_indices(names):
    return tuple(sorted(TERM_NAMES.index(name) for name in names))


@pytest.mark.parametrize("method", ["branch_and_bound", "complete", "normal_systems"])
@pytest.mark.parametrize("forced", [[], ["has_garage"], ["region", "district"]])
def test_exact_methods_match_brute_force(method, forced):
    for seed, criterion in enumerate(CRITERIA):
        table = generate_table(seed)
        y = table.y.to_numpy()
        fits = fit_admissible_subsets(build_blocks(table), y, PARENTS, get_indices(forced))
        options = {"criterion": criterion, "method": method, "include": forced, "variance": 1}
        result = optreg.search(table, formula=FORMULA, top=3, **options)
        assert result.proven
        scorer = ReferenceScorer(
            criterion, len(y), len(y) * y.var(), len(TERM_NAMES), forced=len(forced)
        )
        scorer.check_ranking(
            list(map(get_indices, result.table.terms)), fits, 3, criterion == "rss"
        )


def test_table_counts_only_estimable_columns():
    table = generate_table(0)
    blocks = build_blocks(table)
    fits = {fit.terms: fit for fit in fit_admissible_subsets(blocks, table.y.to_numpy(), PARENTS)}
    result = optreg.search(table, formula=FORMULA, criterion="aic", top=20)
    deficient_count = 0
    for row in result.table.itertuples():
        fit = fits[get_indices(row.terms)]
        assert row.sigma == pytest.approx(math.sqrt(fit.rss / (ROW_COUNT - fit.coefficients)))
        assert row.press == pytest.approx(fit.press)
        deficient_count += fit.coefficients <= sum(blocks[term].shape[1] for term in fit.terms)
    assert deficient_count > 0


def test_shards_match_one_process():
    table = generate_table(1)
    expected = optreg.search(table, formula=FORMULA, criterion="bic")
    with ThreadPoolExecutor(2) as executor:
        actual = optreg.search(table, formula=FORMULA, criterion="bic", executor=executor)
    assert actual.proven
    pd.testing.assert_frame_equal(actual.table, expected.table)


def test_f_test_has_the_rank_increase_as_its_degrees_of_freedom():
    table = generate_table(2)
    table["y"] += 3 * (table.finish == "is_ill_conditioned")
    options = {"method": "forward", "include": "kind", "p_enter": 0.05}
    path = optreg.search(table, formula="y ~ kind + finish", **options).path
    # The two factors have 5 columns with the intercept, and rank 4.
    residual_df = ROW_COUNT - 4
    statistic = (path.rss[0] - path.rss[1]) / (path.rss[1] / residual_df)
    assert path.p_value[1] == pytest.approx(stats.f.sf(statistic, 1, residual_df), rel=1e-6, abs=0)


def test_stepwise_removes_a_term_that_a_finer_factor_makes_redundant():
    table = generate_table(3)
    noise = np.random.default_rng(3).normal(size=ROW_COUNT)
    noise -= pd.Series(noise).groupby(table.kind).transform("mean")
    table["y"] = 50 * table.has_garage + 0.5 * (table.kind == "attached") + noise
    result = optreg.search(table, formula="y ~ has_garage + kind", method="forward", p_enter=0.09)
    moves = list(zip(result.path.move, result.path.term, strict=True))[1:]
    assert moves == [("add", "has_garage"), ("add", "kind"), ("remove", "has_garage")]
    assert result.table.terms[0] == ("kind",)


def generate_aliased_factors():
    """Four copies of a factor of 8 levels have 28 columns of rank 7, on 24 rows."""
    rng, levels = np.random.default_rng(0), np.arange(24) % 8
    table = pd.DataFrame({name: [f"{name}{level}" for level in levels] for name in "fghk"})
    x = rng.normal(size=24)
    return table.assign(x=x, y=3.0 * levels + 2 * x + 0.1 * rng.normal(size=24))


def test_search_notes_only_the_dependencies_that_bar_a_model():
    def list_relations(table):
        notes = optreg.search(table, "y", criterion="bic").notes
        return [note.fields["relation"] for note in notes if note.code == "exact_dependency"]

    table = generate_table(0)
    assert list_relations(table) == []
    # The factors before them determine both indicators.
    assert list_relations(table.assign(no_garage=1 - table.has_garage)) == [
        "no_garage = 1 - has_garage"
    ]


def test_is_wide_counts_only_estimable_columns():
    table = generate_aliased_factors()
    result = optreg.search(table, "y")
    assert (result.criterion, result.best.terms) == ("press", ("f", "x"))
    assert "wide_data_cap" not in [note.code for note in result.notes]
    assert optreg.search(table[:11], "y", factors=list("fghk")).criterion == "ebic"


def test_search_forces_aliased_factors_with_more_columns_than_rows():
    table = generate_aliased_factors()
    result = optreg.search(table, "y", include=list("fghk"), criterion="bic")
    assert result.table.terms[0] == (*"fghk", "x")
    assert result.best.rss == pytest.approx(optreg.fit(table, formula="y ~ f + x").rss)
    with pytest.raises(optreg.DataError) as caught:
        optreg.search(table[:9], "y", factors=list("fghk"), include=[*"fghk", "x"])
    assert caught.value.code == "too_few_rows"


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("random_count", [4, 30])
def test_find_unit_leverage_rows_matches_the_pseudoinverse(intercept, random_count):
    rng = np.random.default_rng(0)
    random, weights = rng.normal(size=(random_count, 20)), rng.uniform(1, 3, 20)
    columns = np.vstack([random[0] + random[1], random, random[2] + (np.arange(20) == 7)])
    matrix = (np.vstack([np.ones((int(intercept), 20)), columns]) * np.sqrt(weights)).T
    expected = np.flatnonzero(np.diag(matrix @ np.linalg.pinv(matrix, rcond=1e-10)) > 1 - 1e-9)
    actual = find_unit_leverage_rows(DesignArrays(columns, np.zeros(20), weights, intercept))
    assert actual.tolist() == expected.tolist() == ([7] if random_count == 4 else [*range(20)])
