"""The limits on new rows."""

import numpy as np
import pandas as pd
import pytest
from adaptive_samples import PURPOSES, run_adapt, simulate_table


def test_equation_matches_predict_with_bounds():
    data = simulate_table(
        y=lambda d, e: np.exp(0.4 * (np.sin(2 * d.a) + d.b * d.c + 0.3 * e + d.d))
    )
    data["d"] = np.exp(data.d)
    model = run_adapt(data).model
    assert model.prediction_kind == "mean"
    text = model.equation(digits=17).partition(" = ")[2].replace("^", "**")
    assert eval(text, vars(np) | dict(data.items())).to_numpy() == pytest.approx(
        model.predict(data)
    )


@pytest.mark.parametrize("purpose", ["forecast", "both"])
def test_predict_is_bounded_on_extreme_rows(purpose):
    data = np.exp(simulate_table(y=lambda d, e: 0.5 * d.a + 0.3 * d.b**2 + 0.2 * e))
    model = run_adapt(data, purpose).model
    assert model.spec.response.transformed
    extreme = pd.DataFrame({name: [-1e6, 0, 1e6] for name in "abcde"})
    assert ((model.predict(extreme) >= 0) & (model.predict(extreme) < 3 * data.y.max())).all()


@pytest.mark.parametrize(
    "curve", [lambda d: d.a**3 - d.a, lambda d: 2 * d.a * d.b, lambda d: d.a**2]
)
def test_predict_extends_description_along_tangent(curve):
    data = simulate_table(y=lambda d, e: curve(d) + 0.5 * e) + 100
    model = run_adapt(
        data, "description", forbid=["transform_response", "transform_predictors"]
    ).model
    assert model.predict(data) == pytest.approx(model.observations.fitted.to_numpy())
    assert len(model.terms) > len(model.inputs)
    far = model.predict(pd.DataFrame({name: [110, 120, 130] for name in "abcde"}))
    assert far[2] - far[1] == pytest.approx(far[1] - far[0])
    assert far[0] > data.y.max()


@pytest.mark.parametrize("purpose", PURPOSES)
def test_predict_extrapolates_precise_power_law(purpose):
    data = simulate_table(y=lambda d, e: 0.002 * e).assign(a=np.linspace(1, 4, 120))
    data["y"] = data.a**2.5 * np.exp(data.y)
    new = data[:1].assign(a=10.0)
    assert run_adapt(data, purpose).model.predict(new) == pytest.approx([10**2.5], rel=0.02)


def test_predict_caps_noisy_exponential_description():
    data = simulate_table(y=lambda d, e: np.exp(d.a + 0.7 * e))
    model = run_adapt(data, "description").model
    assert model.prediction_kind == "median"
    assert data.y.max() < model.predict(data[:1].assign(a=30.0))[0] < 2 * data.y.max()
    far = model.predict_interval(data[:1].assign(a=30.0)).iloc[0]
    assert far.lower <= far.prediction < far.upper
