"""Criteria on control samples and folds."""

import itertools

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.validation import (
    split_by_mask,
    split_control,
    split_k_fold,
)
from search_problems import (
    generate_correlated,
    generate_factor_table,
    get_indices,
)


def compute_held_out_rmse(x, y, weights, columns, splits):
    design, root = np.column_stack([np.ones(len(y)), x[:, list(columns)]]), np.sqrt(weights)
    design, y = design * root[:, None], y * root
    errors = [y[b] - design[b] @ np.linalg.lstsq(design[a], y[a])[0] for a, b in splits]
    return np.sqrt(np.mean(np.concatenate(errors) ** 2))


ROWS, GROUPS = np.arange(40), np.arange(40) // 5
CASES = {
    "control": (
        {"control": [1, 5, 9, 20, 33]},
        lambda rng: [split_by_mask(np.isin(ROWS, [1, 5, 9, 20, 33]))],
    ),
    "last": ({"control": 0.4, "order": -ROWS}, lambda rng: [(ROWS[16:], ROWS[:16])]),
    "random": ({"criterion": "control"}, lambda rng: [split_control(ROWS, 0.25, rng)]),
    "repeated": ({"repeats": 3}, lambda rng: [split_control(ROWS, 0.25, rng) for _ in range(3)]),
    "kfold": ({"folds": 4}, lambda rng: split_k_fold(ROWS, 4, rng)),
    "grouped": (
        {"groups": GROUPS, "folds": 8},
        lambda rng: [(ROWS[g != GROUPS], ROWS[g == GROUPS]) for g in range(8)],
    ),
    "forward": (
        {"criterion": "forward_in_time", "folds": 2},
        lambda rng: [(ROWS[:20], ROWS[20:30]), (ROWS[:30], ROWS[30:])],
    ),
}


@pytest.mark.parametrize("method", ["branch_and_bound", "complete"])
@pytest.mark.parametrize("case", CASES)
def test_held_out_errors_equal_literal_refits(case, method):
    (x, y), (options, create_splits) = generate_correlated(7, column_count=9), CASES[case]
    weights, splits = np.linspace(1, 3, 40), create_splits(np.random.default_rng(0))
    subsets = [s for size in range(10) for s in itertools.combinations(range(9), size)]
    expected = sorted(
        (compute_held_out_rmse(x, y, weights, subset, splits), subset) for subset in subsets
    )[:5]
    result = optreg.search(1e3 * (x + 1e4), y, weights=weights, method=method, **options)
    assert result.proven
    assert list(map(get_indices, result.table.terms)) == [subset for _, subset in expected]
    assert result.table[result.criterion].tolist() == pytest.approx([e for e, _ in expected])
    assert result.best.n == 40


@pytest.mark.parametrize("criterion", ["control", "kfold", "forward_in_time"])
def test_held_out_bound_prunes_no_listed_model(criterion):
    x, y = generate_correlated(2, row_count=300, column_count=16)
    bounded, complete = (
        optreg.search(x, y, criterion=criterion, method=m) for m in ("branch_and_bound", "complete")
    )
    pd.testing.assert_frame_equal(bounded.table, complete.table)
    assert bounded.evaluated < complete.evaluated


def test_kfold_with_one_row_per_fold_equals_press():
    x, y = generate_correlated(3, column_count=8)
    by_folds, by_press = optreg.search(x, y, folds=40).table, optreg.search(x, y).table
    assert by_folds.terms.tolist() == by_press.terms.tolist()
    assert (40 * by_folds.kfold**2).tolist() == pytest.approx(by_press.press.tolist())


@pytest.mark.parametrize("method", ["branch_and_bound", "swap", "stepwise", "random_return"])
def test_control_table_equals_named_rows(method):
    data = generate_factor_table(np.random.default_rng(1)).set_axis([f"r{i}" for i in range(50)])
    options = {"formula": "y ~ a*b + g + h", "method": method}
    named = optreg.search(data, control=data.index[35:], **options)
    second = optreg.search(data[:35], control=data[35:], **options)
    assert second.table.terms.tolist() == named.table.terms.tolist()
    assert second.table.control.tolist() == pytest.approx(named.table.control.tolist())
    assert second.best.n == 35


def test_control_pair_of_arrays_equals_a_mask():
    x, y = generate_correlated(1, column_count=6)
    pair, mask = optreg.search(x[:30], y[:30], control=(x[30:], y[30:])), ROWS >= 30
    assert pair.table.control.tolist() == pytest.approx(
        optreg.search(x, y, control=mask).table.control.tolist()
    )


def test_search_omits_the_column_of_groups_or_dates(frame):
    data = frame.assign(
        site=GROUPS, day=pd.date_range("2024-03-01", periods=40).strftime("%d.%m.%Y")
    )
    assert "5 candidates" in str(optreg.search(data, "y", groups="site"))
    by_date = optreg.search(data[::-1], "y", order="day", exclude="site").table
    pd.testing.assert_frame_equal(by_date, optreg.search(frame, "y", order=True).table)


def test_search_on_folds_warns_at_the_time_limit():
    with pytest.warns(optreg.OptregWarning, match="Not proven"):
        assert not optreg.search(
            *generate_correlated(0, 80, 50), criterion="kfold", time_limit=0.2
        ).proven


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"control": 1.5}, "between 0 and 1"),
        ({"control": [3, 99]}, "rows that the table lacks: 99"),
        ({"control": ROWS}, "not all of them"),
        ({"control": {"a": [1.0]}}, "Unknown column 'b'"),
        ({"criterion": "bic", "folds": 3}, "folds does not apply"),
        ({"criterion": "grouped"}, "requires groups"),
        ({"groups": np.zeros(40)}, "share one group"),
        ({"resamples": 5}, "requires validate"),
    ],
)
def test_search_rejects_invalid_split_options(frame, keywords, message):
    with pytest.raises(optreg.DataError, match=message):
        optreg.search(frame, "y", **keywords)


def test_control_table_notes_its_incomplete_rows(frame):
    control = frame[30:].copy()
    assert "control_rows_dropped" not in list_note_codes(frame[:30], control)
    control.loc[31, "a"] = control.loc[35, "y"] = np.nan
    assert "control_rows_dropped" in list_note_codes(frame[:30], control)
    result = optreg.search(frame[:30], "y", control=control)
    assert result.notes[0].fields["dropped_count"] == 2
    assert result.table.equals(optreg.search(frame[:30], "y", control=control.dropna()).table)


def list_note_codes(data, control):
    return [note.code for note in optreg.search(data, "y", control=control).notes]
