"""From a file to a saved model to predictions."""

import io
import pickle

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(line, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.csv").write_text(text)
        main(line.split())
        return capsys.readouterr()

    return command


def training(levels, separator=","):
    """y = x + 10 × the position of the level."""
    rows = [(levels[i % 3], i * i % 7, i * i % 7 + 10 * (i % 3)) for i in range(18)]
    return "".join(separator.join(map(str, row)) + "\n" for row in ["gxy", *rows])


def predictions(output):
    return pd.read_csv(io.StringIO(output.out)).prediction.tolist()


@pytest.mark.parametrize(
    "levels",
    [
        ["1.1", "1.10", "x"],
        ["01", "1", "001"],
        ["5 mg", "5 g", "placebo"],
        ["12345678901234567891", "12345678901234567892", "3"],
        ["NA", "EU", "APAC"],
        ["TRUE", "FALSE", "maybe"],
    ],
)
def test_levels_keep_their_spelling(run, levels):
    run("fit old.csv -y y --factors g --save m.json", old=training(levels))
    assert set(optreg.load("m.json").levels["g"]) == set(levels)
    for position, level in enumerate(levels):
        output = run("predict m.json new.csv", new=f"g,x\n{level},1\n")
        assert predictions(output) == pytest.approx([1 + 10 * position])


def test_the_model_decides_whether_na_is_a_level(run):
    for levels, expected in [(["NA", "Asia", "Europe"], 1), (["US", "EU", "UK"], np.nan)]:
        run("fit old.csv -y y --missing= --save m.json", old=training(levels))
        output = run("predict m.json new.csv", new=f"g,x\nNA,1\n{levels[1]},1\n")
        assert predictions(output) == pytest.approx([expected, 11], nan_ok=True)


def test_numeric_codes_keep_their_order_and_their_gaps():
    text = training(["10", "2,5", "9"], ";") + "-;1;1\n"
    data = optreg.read_table(io.StringIO(text), factors="g")
    model = optreg.fit(data, "y", factors="g")
    assert (model.levels, model.n) == ({"g": ("2.5", "9", "10")}, 18)
    with pytest.raises(optreg.DataError, match="Unknown column 'h'"):
        optreg.read_table(io.StringIO(text), factors="h")


def test_a_model_fitted_to_numbers_reads_them_with_their_unit(run):
    data = optreg.read_table(io.StringIO(training(["5 mg", "10 mg", "20 mg"])))
    optreg.fit(data, "y", factors="g").save("m.json")
    output = run("predict m.json new.csv", new="g,x\n10 mg,1\n5 mg,2\n")
    assert predictions(output) == pytest.approx([11, 2])


def test_a_level_is_never_guessed():
    text = training(["1.1", "1.10", "12345678901234567891"])
    model = optreg.fit(optreg.read_table(io.StringIO(text), factors="g"), "y", factors="g")
    with pytest.raises(optreg.DataError, match="any of the levels"):
        model.predict({"g": [1.1], "x": [0]})
    with pytest.raises(optreg.DataError, match="never saw"):
        model.predict({"g": ["12345678901234567892"], "x": [0]}, unseen_levels="error")


def test_predictions_carry_the_labels_of_the_rows(run):
    run("fit old.csv -y y --save m.json", old=training("abc"))
    output = run("predict m.json new.csv", new=",g,x\nmon,a,1\ntue,b,2\n")
    assert pd.read_csv(io.StringIO(output.out)).label.tolist() == ["mon", "tue"]


def test_only_a_predictor_is_offered_as_a_factor(run):
    stray = training("abc") + "a,oops,1\n"
    assert "--factors" in run("fit bad.csv -y y", bad=stray).err
    run("fit old.csv -y y --save m.json", old=training("abc"))
    for line in ["fit bad.csv -y x", "predict m.json bad.csv", "identify bad.csv --column x"]:
        message = run(line).err
        assert "Correct or empty" in message
        assert "factors" not in message


def test_a_wide_ridge_model_survives_before_its_covariance_is_needed(tmp_path):
    random = np.random.default_rng(0)
    x, y, weights = random.normal(size=(40, 90)), random.normal(size=40), random.uniform(1, 5, 40)
    model = optreg.fit(x, y, estimator="ridge", weights=weights)
    copy = pickle.loads(pickle.dumps(model))
    model.save(tmp_path / "m.json")
    expected = optreg.load(tmp_path / "m.json").predict_interval(x)
    pd.testing.assert_frame_equal(copy.predict_interval(x), expected)
    rows = model.observations
    np.testing.assert_allclose(rows.fitted, expected.prediction, atol=1e-12)
    assert model.press == pytest.approx(weights @ rows.loo_residual**2)


def test_one_row_of_a_frame_is_predicted_as_a_row():
    data = optreg.read_table(io.StringIO(training("abc")))
    model = optreg.fit(data, "y")
    assert model.predict_interval(data.iloc[4]).prediction.to_dict() == pytest.approx({4: 12})
    line = optreg.fit(data, formula="y ~ x")
    np.testing.assert_array_equal(line.predict(data.x), line.predict(data))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
def test_a_wide_array_is_read_like_its_columns(dtype):
    random = np.random.default_rng(0)
    x, y = random.integers(-100, 100, (12, 30)).astype(dtype), random.normal(size=12)
    x[:, 3] = 7
    x[5, 8] = 0 if dtype is np.int8 else np.nan
    columns = {f"x{j + 1}": values for j, values in enumerate(x.T)}
    whole, apart = (optreg.fit(table, y, estimator="ridge") for table in (x, columns))
    assert (whole.notes, whole.spec) == (apart.notes, apart.spec)
    np.testing.assert_array_equal(whole.estimates, apart.estimates)
