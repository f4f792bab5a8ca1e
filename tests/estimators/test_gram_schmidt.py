"""The stepwise order, against refitting each candidate."""

import optreg
import pytest


@pytest.mark.parametrize("criterion", [None, "press", "sigma", "bic", "aic", "aicc"])
def test_fit_gram_schmidt_equals_forward_selection_by_sigma(mixed_frame, criterion):
    data = mixed_frame.assign(
        y=mixed_frame.y + 0.5 * (mixed_frame.g == "q"), b=mixed_frame.b + mixed_frame.a
    )
    model = optreg.fit(
        data, "y", weights="w", estimator="gram_schmidt", order="stepwise", criterion=criterion
    )
    best = optreg.fit(data, formula="y ~ 1", weights="w")
    while rest := [name for name in "abcdeg" if name not in best.terms]:
        fits = (optreg.fit(data, "y", predictors=[*best.terms, n], weights="w") for n in rest)
        step = min(fits, key=lambda fit: fit.sigma)
        if criterion and step.get_statistic(criterion) >= best.get_statistic(criterion):
            break
        best = step
    assert model.terms == best.terms
    assert model.shares.sum() == pytest.approx(best.r2)
    assert model.selected == (len(best.terms) < 6)


def test_fit_gram_schmidt_obeys_constraints_and_names_skipped_terms(frame):
    data = frame.assign(twin=2 * frame.a, y=frame.y + 9 * frame.b * frame.d)
    options = {"estimator": "gram_schmidt", "formula": "y ~ a + twin + b*d + e"}
    model = optreg.fit(data, include="e", **options)
    assert model.terms[0] == "e"
    assert {"b", "d"} < set(model.terms[: model.terms.index("b:d")])
    assert "Passed over 'twin'" in str(model)
    with pytest.raises(optreg.DataError, match="included 'twin'"):
        optreg.fit(data, include=["a", "twin"], **options)


@pytest.mark.parametrize("criterion", ["press", "adj_r2", "bic", "ebic"])
def test_fit_gram_schmidt_stops_at_an_exact_fit(frame, criterion):
    data = frame.assign(y=1e6 + 3 * frame.d - frame.b)
    assert optreg.fit(data, "y", estimator="gram_schmidt", criterion=criterion).terms == ("d", "b")


def test_fit_gram_schmidt_keeps_one_residual_df_on_wide_data(frame):
    model = optreg.fit(frame[:5], "y", estimator="gram_schmidt", order="stepwise")
    assert len(model.terms) == 3
    assert model.remarks[-1].code == "terms_omitted"


@pytest.mark.parametrize("scale", [3, 0.7, -11.3, 1e5])
@pytest.mark.parametrize("noise", [0, 1])
def test_fit_gram_schmidt_breaks_ties_by_the_given_order(frame, scale, noise):
    data = frame.assign(rescaled=scale * frame.a + 1, y=20 * frame.a + noise * frame.e)
    for predictors in (["a", "rescaled"], ["rescaled", "a"]):
        model = optreg.fit(
            data, "y", predictors=predictors, estimator="gram_schmidt", order="stepwise"
        )
        assert model.terms == (predictors[0],)
        assert model.notes[-1].code == "dependent_terms_skipped"


def test_fit_gram_schmidt_skips_a_factor_with_an_aliased_column(mixed_frame):
    data = mixed_frame.assign(is_q=(mixed_frame.g == "q").astype(float))
    options = {"estimator": "gram_schmidt", "formula": "y ~ is_q + g + a"}
    model = optreg.fit(data, include="is_q", **options)
    assert model.terms == ("is_q", "a")
    assert "Passed over 'g'" in str(model)
    with pytest.raises(optreg.DataError, match="included 'g'"):
        optreg.fit(data, include=["is_q", "g", "a"], **options)


def test_fit_gram_schmidt_keeps_a_nearly_collinear_term(frame):
    data = frame.assign(similar=frame.a + 1e-5 * frame.e)
    model = optreg.fit(data, formula="y ~ a + similar", estimator="gram_schmidt", order="stepwise")
    assert set(model.terms) == {"a", "similar"}
