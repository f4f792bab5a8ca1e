"""The keys and the kinds of the current format. Once released, they never change."""

import msgspec
import pytest
from optreg.serialization import schema
from optreg.serialization.files import MODEL_CLASSES

EXPECTED_KEYS = {
    schema.Envelope: "format format_version kind written_by fit",
    schema.SavedMessage: "code text fields",
    schema.SavedFactor: "column levels coding conditions counts",
    schema.SavedSpline: "label argument knots degree natural",
    schema.SavedPower: "base power",
    schema.SavedTerm: (
        "name powers factors aliased splines indicators relations polynomial powers_label"
    ),
    schema.SavedSpec: (
        "response invertible intercept terms inputs ranges weight_column adjustment offset fills "
        "dates"
    ),
    schema.SavedVariance: "blueprint coefficients limits",
    schema.SavedErrorModel: "variance quantiles inflation rho last_error",
    schema.SavedLinearEstimate: (
        "intercept slopes centres level covariance_root leverage_root sigma df remainders"
    ),
    schema.SavedTables: "effects path coefficient_path",
    schema.SavedModel: (
        "estimator standard_errors blueprint estimate n statistics selected adapted penalty_tuned "
        "notes remarks tables error_law footprint call"
    ),
    schema.SavedMultiResponse: "models residual_covariance",
    schema.SavedBiasCorrection: "bias inflation",
    schema.SavedRelation: (
        "method equation variables terms ranges side coefficients covariance_root allowance noise "
        "n statistics notes"
    ),
}


@pytest.mark.parametrize(
    "record", [schema.Envelope, *schema.Record.__subclasses__()], ids=lambda each: each.__name__
)
def test_record_has_the_pinned_keys(record):
    keys = [field.encode_name for field in msgspec.structs.fields(record)]
    assert keys == EXPECTED_KEYS[record].split()


def test_kinds_and_estimators_have_the_pinned_names():
    assert set(schema.KINDS) == {"implicit", "model", "several"}
    assert set(MODEL_CLASSES) == {
        *("ols", "gram_schmidt", "gls", "ridge", "bayes", "robust_bayes"),
        *("huber", "bisquare", "mm", "tls"),
    }
