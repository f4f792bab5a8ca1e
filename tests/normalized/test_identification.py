import json
import math

import pandas as pd
import pytest
from matplotlib import pyplot
from optreg import normalized
from optreg.cli import main
from optreg.normalized import density, entropy, identify, monitor
from samples import WORKED_SAMPLE, draw_sample
from scipy import stats


def test_identify_reproduces_the_worked_example():
    scaled = normalized.scale(WORKED_SAMPLE)
    assert scaled.values == pytest.approx([0, 0.1, 0.2, 0.3, 0.5, 1])
    assert scaled.restore(scaled.values) == pytest.approx(WORKED_SAMPLE)
    assert normalized.indicators(WORKED_SAMPLE) == pytest.approx(
        (0.35, 0.109167, 0.036, 0.033073), abs=1e-6
    )
    baseline = identify(WORKED_SAMPLE, corrected=False).table.iloc[0]
    assert baseline["density"] == "beta(1,2)"
    assert baseline[["distance", "statistic", "lambda"]].tolist() == pytest.approx(
        [0.068, 1 / 6, 0.408], abs=5e-4
    )
    best = identify(WORKED_SAMPLE).best
    assert best.name == "truncated exponential"
    assert (best.distance, best.statistic) == pytest.approx((0.0118, 0.119), rel=0.005)
    assert best.support == pytest.approx((1.63, 23.12), abs=0.005)
    assert entropy(WORKED_SAMPLE, bins=3).counts.tolist() == [4, 1, 1]
    assert entropy(WORKED_SAMPLE, bins=3).value == pytest.approx(0.8676, abs=5e-5)


def test_identify_accepts_user_defined_densities():
    arch = density(math.sin, (0, math.pi), "arch")
    assert arch.cdf(0.25) == pytest.approx((1 - math.cos(math.pi / 4)) / 2, abs=1e-6)
    sample = draw_sample(stats.t(2, 50, 3), 400)
    user_defined = [arch, stats.t(2), stats.beta(2, 3), lambda u: u, lambda u: 1 - u]
    result = identify(sample, extra=user_defined, draws=99)
    assert result.plausible == ("t",)
    assert (result.best.location, result.best.scale) == pytest.approx((50, 3), abs=0.5)
    assert {"arch", "beta", "custom", "custom 2"} < set(result.table["density"])
    assert identify(sample, densities={"wide": stats.cauchy}, draws=19).best.name == "wide"


@pytest.mark.parametrize("digits", [1, 12])
def test_identify_is_invariant_to_units(digits):
    sample = draw_sample(stats.gamma(4), 40).round(digits)
    baseline, other = identify(sample, draws=99), identify(1e-30 * (sample + 273), draws=99)
    assert other.plausible == baseline.plausible
    assert other.quantile(0.9) == pytest.approx(
        1e-30 * (baseline.quantile(0.9) + 273), abs=0, rel=1e-8
    )


def test_plot_draws_a_name_with_dollar_signs():
    sample = pd.Series(draw_sample(stats.norm(), 40).round(1), name="$x^$")
    actual, monitored = identify(sample, draws=19), monitor(sample, tolerance=(-3, 3))
    for figure in (actual.plot(), actual.plot("indicators"), monitored.plot()):
        figure.canvas.draw()
        assert len(figure.axes) == 2
        pyplot.close(figure)


def test_identify_command_prints_json_and_errors(capsys):
    assert main(["identify", "examples/thickness.csv", "--json", "--lower", "0"]) == 0
    record = json.loads(capsys.readouterr().out)
    expected = identify(pd.read_csv("examples/thickness.csv")["thickness"], (0, None))
    assert (record["best"], record["quantiles"]["0.5"]) == (
        expected.best.name,
        expected.quantile(0.5),
    )
    assert main(["identify", "examples/thickness.csv", "--upper", "50"]) == 1
    assert "outside the bounds" in capsys.readouterr().err
