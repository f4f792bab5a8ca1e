"""Several responses, against separate fits."""

import numpy as np
import optreg
import pytest


def test_multi_response_equals_separate_fits(frame, tmp_path):
    data = frame.assign(z=frame.b + frame.y**2, w=np.linspace(1, 2, 40), g=list("pq") * 20)
    data.loc[5, "z"] = np.nan
    fit = optreg.fit(data, ["y", "z"], weights="w")
    separate_models = {
        name: optreg.fit(data.dropna().drop(columns=other), name, weights="w")
        for name, other in ["yz", "zy"]
    }
    assert list(fit) == ["y", "z"]
    assert "'z' (1)" in str(fit)
    for name, model in separate_models.items():
        np.testing.assert_allclose(fit[name].coefficients, model.coefficients, rtol=1e-10)
        np.testing.assert_allclose(fit.covariance.loc[name, name], model.covariance, rtol=1e-9)
    y, z = (model.observations for model in separate_models.values())
    expected = (y.weight * y.residual * z.residual).sum() / (39 - 7)
    assert fit.residual_covariance.loc["y", "z"] == pytest.approx(expected)
    fit.save(tmp_path / "fit.json")
    loaded = optreg.load(tmp_path / "fit.json")
    assert str(loaded) == str(fit)
    np.testing.assert_allclose(
        loaded.predict(data).T, [m.predict(data) for m in separate_models.values()]
    )


def test_multi_response_accepts_an_array_or_a_frame(frame):
    x, responses = frame[["a", "b"]], frame[["y", "c"]]
    by_name = optreg.fit(frame, ["y", "c"], predictors=["a", "b"])
    assert optreg.fit(x, responses).coefficients.equals(by_name.coefficients)
    by_array = optreg.fit(x.to_numpy(), responses.to_numpy())
    assert list(by_array) == ["y1", "y2"]
    np.testing.assert_array_equal(by_array.coefficients, by_name.coefficients)
    assert isinstance(optreg.fit(x, frame.y.tolist()), optreg.Model)
    assert isinstance(optreg.fit(x, frame[["y"]].to_numpy()), optreg.Model)
