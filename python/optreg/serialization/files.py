"""`optreg.save` and `optreg.load`, and the conversion of fits to and from their records."""

import os
from itertools import pairwise
from pathlib import Path

import msgspec

from optreg import _core
from optreg._utils.arguments import validate_choice
from optreg._utils.files import FilePath, write_atomically
from optreg.design.expressions import parse_tree
from optreg.design.model_spec import ModelSpec, Response
from optreg.design.monomials import check_column_count
from optreg.design.terms import AliasRelation, CentredPolynomial, Factor, Spline, Term
from optreg.estimators.bayesian_ridge import BayesianRidgeModel, RobustBayesianRidgeModel
from optreg.estimators.gls import GlsModel
from optreg.estimators.gram_schmidt import GramSchmidtModel
from optreg.estimators.ols import LeastSquaresModel
from optreg.estimators.ridge import PATH_COLUMNS, RidgeModel, RidgePath
from optreg.estimators.robust import BisquareModel, HuberModel, MMModel
from optreg.estimators.tls import TotalLeastSquaresModel
from optreg.exceptions import DataError
from optreg.implicit.dataset import LocalBasis, validate_noise, validate_range
from optreg.implicit.estimates import SavedEstimate
from optreg.implicit.relation import METHOD_TITLES, Relation
from optreg.implicit.solvers import BiasCorrection, FixedSide
from optreg.implicit.terms import TermSet
from optreg.models.error_model import AdjustedResponse, ErrorModel, VarianceFunction
from optreg.models.estimate import LinearEstimate
from optreg.models.model import Model
from optreg.models.multi_response import MultiResponse
from optreg.models.training import Checksum, TrainingFingerprint
from optreg.results import SavableResult
from optreg.serialization import schema
from optreg.serialization.migrations import migrate
from optreg.serialization.schema import FORMAT_VERSION, pack_matrix, unpack_array

MAX_FILE_BYTES = 4_000_000_000
RELATION_STATISTICS = {"rms_distance", "median_distance", "max_distance", "sigma"}
# By the value of the key "estimator", which is independent of `Model.estimator`.
MODEL_CLASSES: dict[str, type[Model]] = {
    "ols": LeastSquaresModel,
    "gram_schmidt": GramSchmidtModel,
    "gls": GlsModel,
    "ridge": RidgeModel,
    "bayes": BayesianRidgeModel,
    "robust_bayes": RobustBayesianRidgeModel,
    "huber": HuberModel,
    "bisquare": BisquareModel,
    "mm": MMModel,
    "tls": TotalLeastSquaresModel,
}


def save(fit: SavableResult, path: FilePath) -> None:
    """Write a fit, without its training rows, as JSON that `optreg.load` reads.

    Parameters
    ----------
    fit : Model, MultiResponse or implicit.Relation
        The fit to save. `fit.save(path)` does the same.
    path : str or path-like
        The file, which is replaced atomically.

    Examples
    --------
    >>> import optreg
    >>> optreg.save(optreg.fit(optreg.load_example("reactor"), "yield"), "yield.json")
    """
    record = _pack_fit(fit)
    kind = next(name for name, each in schema.KINDS.items() if isinstance(record, each))
    try:
        content = msgspec.Raw(msgspec.json.encode(record))
    except UnicodeError:
        raise DataError(
            "invalid_unicode", t"A name or a level is not valid Unicode. Rename it, and refit."
        ) from None
    envelope = schema.Envelope("optreg", FORMAT_VERSION, kind, _core.VERSION, content)
    write_atomically(path, msgspec.json.format(msgspec.json.encode(envelope), indent=1) + b"\n")


def load(path: FilePath) -> Model | MultiResponse | Relation:
    """Read a fit that this or any earlier release saved. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path-like
        The file that `save` wrote.

    Returns
    -------
    Model, MultiResponse or implicit.Relation
        A fit of the class that was saved. It predicts identically, but has no training rows.

    Raises
    ------
    DataError
        If the file cannot be read, is damaged, or has a later format.

    Examples
    --------
    >>> import optreg
    >>> optreg.fit(optreg.load_example("reactor"), formula="yield ~ temp").save("yield.json")
    >>> optreg.load("yield.json").terms
    ('temp',)
    """
    if not isinstance(path, str | os.PathLike):
        raise DataError("invalid_path", t"Expected the path of a saved model, not {path!r}.")
    name, file = os.fspath(path), Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise DataError("invalid_file", t"it is larger than {MAX_FILE_BYTES:,} bytes")
        envelope = msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=schema.Envelope)
        if 1 <= (version := envelope.format_version) <= FORMAT_VERSION:
            return _unpack_fit(_decode_record(envelope))
    except OSError as error:
        raise DataError(
            "read_failed", t"Cannot read {name!r}: {error.strerror}. Check the path."
        ) from None
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise DataError(
            "invalid_file",
            t"{name!r} is not a model that optreg saved, or it is damaged: "
            t"{str(error).rstrip('.')}. Save the model again.",
        ) from None
    raise DataError(
        "unsupported_format",
        t"{name!r} has format version {version}, from optreg {envelope.written_by}, but this "
        t"optreg reads up to {FORMAT_VERSION}. Upgrade optreg.",
    )


def _decode_record(envelope: schema.Envelope) -> schema.Record:
    record_class = schema.KINDS[validate_choice("kind", envelope.kind, schema.KINDS)]
    fit = msgspec.json.decode(envelope.fit)
    try:
        migrate(fit, envelope.kind, envelope.format_version)
    except (LookupError, TypeError, AttributeError) as error:
        raise DataError(
            "invalid_file", t"it does not follow format {envelope.format_version} ({error!r})"
        ) from None
    return msgspec.convert(fit, record_class)


def _pack_fit(fit: SavableResult) -> schema.Record:
    match fit:
        case Model():
            return _pack_model(fit)
        case MultiResponse():
            models = list(map(_pack_model, fit.values()))
            return schema.SavedMultiResponse(models, pack_matrix(fit.error_covariance))
        case Relation():
            return _pack_relation(fit)
    raise DataError(
        "not_savable",
        t"Cannot save a {type(fit).__name__}. Pass a model, such as the `best` of a search.",
    )


def _unpack_fit(saved: schema.Record) -> Model | MultiResponse | Relation:
    if isinstance(saved, schema.SavedModel):
        return _unpack_model(saved)
    if isinstance(saved, schema.SavedRelation):
        return _unpack_relation(saved)
    assert isinstance(saved, schema.SavedMultiResponse)
    models = list(map(_unpack_model, saved.models))
    by_response = {model.response: model for model in models}
    covariance = unpack_array("residual_covariance", saved.residual_covariance, len(by_response), 2)
    have_same_terms = all(model.spec.terms == models[0].spec.terms for model in models)
    if covariance.shape[1] != len(models) or not have_same_terms:
        raise DataError("invalid_file", t"its models do not belong together")
    return MultiResponse(by_response, covariance)


def _pack_model(model: Model) -> schema.SavedModel:
    tables = schema.SavedTables()
    if isinstance(model, LeastSquaresModel):
        tables.effects = pack_matrix(model.effects[None])
    elif isinstance(model, RidgeModel):
        tables.path = pack_matrix(model.penalty_path.scores)
        tables.coefficient_path = pack_matrix(model.penalty_path.coefficients)
    return schema.SavedModel(
        estimator=next(name for name, each in MODEL_CLASSES.items() if type(model) is each),
        standard_errors=model.standard_errors,
        spec=_pack_spec(model.spec),
        estimate=_pack_estimate(model.estimate),
        n=model.n,
        statistics=schema.pack_numbers(model.compute_all_statistics()),
        selected=model.selected,
        adapted=model.adapted,
        penalty_tuned=isinstance(model, RidgeModel) and model.is_penalty_tuned,
        notes=schema.pack_messages(model.notes),
        remarks=schema.pack_messages(model.remarks),
        tables=tables,
        error_model=_pack_error_model(model.error_model),
        fingerprint=model.fingerprint,
        call=None if model._provenance is None else str(model._provenance),
    )


def _unpack_model(saved: schema.SavedModel) -> Model:
    model_class = MODEL_CLASSES[validate_choice("estimator", saved.estimator, MODEL_CLASSES)]
    spec = _unpack_spec(saved.spec)
    column_count = spec.starts[-1]
    model = model_class(
        spec=spec,
        estimate=_unpack_estimate(saved.estimate, column_count),
        error_model=_unpack_error_model(saved.error_model),
        n=saved.n,
        statistics=schema.unpack_numbers(saved.statistics),
        training=None,
        standard_errors=saved.standard_errors,
        selected=saved.selected,
        adapted=saved.adapted,
        notes=schema.unpack_messages(saved.notes),
        remarks=schema.unpack_messages(saved.remarks),
        **_unpack_subclass_fields(saved, model_class, column_count),
    )
    rows, observed, fitted, weights, deviations, loo_rmse = saved.fingerprint
    if len(deviations) != column_count:
        raise DataError("invalid_file", t"its column standard deviations do not match its terms")
    checksums = Checksum(*observed), Checksum(*fitted), Checksum(*weights)
    row_checksum = None if rows is None else Checksum(*rows)
    model.fingerprint = TrainingFingerprint(row_checksum, *checksums, deviations, loo_rmse)
    model._provenance = saved.call
    return model


def _unpack_subclass_fields(
    saved: schema.SavedModel, model_class: type[Model], column_count: int
) -> dict[str, object]:
    tables = saved.tables
    if issubclass(model_class, LeastSquaresModel):
        effects = unpack_array("effects", tables.effects or [], 1, 2)
        return {"effects": effects.reshape(column_count)}
    if issubclass(model_class, RidgeModel):
        scores = unpack_array("path", tables.path or [], len(PATH_COLUMNS), 2)
        shape = column_count + 1, scores.shape[1]
        coefficients = unpack_array("coefficient_path", tables.coefficient_path or [], shape[0], 2)
        path = RidgePath(scores, coefficients.reshape(shape))
        return {"penalty_path": path, "is_penalty_tuned": saved.penalty_tuned}
    return {}


def _pack_term(term: Term) -> schema.SavedTerm:
    return schema.SavedTerm(
        name=term.name,
        powers=[schema.SavedPower(base.to_list(), power) for base, power in term.powers],
        factors=[
            schema.SavedFactor(
                f.column, f.levels, f.coding, tuple(c.to_list() for c in f.conditions), f.counts
            )
            for f in term.factors
        ],
        aliased=term.aliased,
        splines=tuple(
            schema.SavedSpline(s.label, s.argument.to_list(), s.knots, s.degree, s.natural)
            for s in term.splines
        ),
        indicators=term.indicators,
        relations=term.relations,
        polynomial=term.polynomial,
        powers_label=term.powers_label,
    )


def _unpack_term(saved: schema.SavedTerm) -> Term:
    term = Term(
        name=saved.name,
        powers=tuple((parse_tree(each.base), each.power) for each in saved.powers),
        factors=tuple(
            Factor(f.column, f.levels, f.coding, tuple(map(parse_tree, f.conditions)), f.counts)
            for f in saved.factors
        ),
        splines=tuple(
            Spline(s.label, parse_tree(s.argument), s.knots, s.degree, s.natural)
            for s in saved.splines
        ),
        indicators=saved.indicators,
        aliased=saved.aliased,
        relations=tuple(AliasRelation(*relation) for relation in saved.relations),
        polynomial=None if saved.polynomial is None else CentredPolynomial(*saved.polynomial),
        powers_label=saved.powers_label,
    )
    check_column_count(term.width, "the model")
    if not _is_consistent(term):
        raise DataError("invalid_file", t"the parts of the term {term.name!r} do not match")
    return term


def _is_consistent(term: Term) -> bool:
    powers = [power for _, power in term.powers]
    centres, parts = term.polynomial or (powers, [(powers, 1.0)])
    return (
        0 < term.width == len(term.list_cells()) + len(term.indicators)
        and set(term.indicators) <= set(term.iterate_numeric_inputs())
        and all({len(f.conditions), len(f.counts)} <= {0, len(f.levels)} for f in term.factors)
        and all(a < b for spline in term.splines for a, b in pairwise(spline.knots))
        and {len(centres), *(len(exponents) for exponents, _ in parts)} == {len(powers)}
        and powers in [list(exponents) for exponents, _ in parts]
        and all(0 <= k <= top for own, _ in parts for k, top in zip(own, powers, strict=True))
    )


def _pack_spec(spec: ModelSpec) -> schema.SavedSpec:
    response, adjustment = spec.response, None
    if isinstance(response, AdjustedResponse):
        adjustment = response.scale, response.ceiling
    return schema.SavedSpec(
        response=response.expression.to_list(),
        invertible=response.invertible,
        intercept=spec.intercept,
        terms=list(map(_pack_term, spec.terms)),
        inputs=tuple(spec.inputs),
        ranges=dict(spec.ranges),
        weight_column=spec.weight_column,
        adjustment=adjustment,
        offset=None if spec.offset is None else spec.offset.to_list(),
        fills=dict(spec.fills),
        dates=spec.dates,
    )


def _unpack_spec(saved: schema.SavedSpec) -> ModelSpec:
    response = Response(expression := parse_tree(saved.response), saved.invertible)
    if saved.invertible and len(list(expression.iterate_columns())) != 1:
        raise DataError("invalid_file", t"the response cannot be inverted")
    if saved.adjustment is not None:
        response = AdjustedResponse(expression, saved.invertible, *saved.adjustment)
    spec = ModelSpec(
        response=response,
        terms=tuple(map(_unpack_term, saved.terms)),
        intercept=saved.intercept,
        inputs=saved.inputs,
        ranges=saved.ranges,
        weight_column=saved.weight_column,
        offset=None if saved.offset is None else parse_tree(saved.offset),
        fills=saved.fills,
        dates=saved.dates,
    )
    for name in spec.list_inputs(("column",)):
        has_indicator = any(name in term.indicators for term in spec.terms)
        fill = saved.fills.get(name, None if has_indicator else 0.0)
        if name not in saved.ranges or not isinstance(fill, float):
            raise DataError("invalid_file", t"the input {name!r} lacks its range or its fill value")
    check_column_count(spec.starts[-1], "the model")
    return spec


def _pack_error_model(errors: ErrorModel) -> schema.SavedErrorModel:
    variance = None
    if (function := errors.variance) is not None:
        coefficients = function.coefficients.tolist()
        variance = schema.SavedVariance(_pack_spec(function.spec), coefficients, function.limits)
    quantiles = None if errors.quantiles is None else errors.quantiles.tolist()
    return schema.SavedErrorModel(
        variance, quantiles, errors.inflation, errors.rho, errors.last_error
    )


def _unpack_error_model(saved: schema.SavedErrorModel) -> ErrorModel:
    variance, quantiles = None, None
    if saved.variance is not None:
        spec = _unpack_spec(saved.variance.spec)
        coefficients = unpack_array("variance", saved.variance.coefficients, spec.starts[-1] + 2)
        variance = VarianceFunction(spec, coefficients, saved.variance.limits)
    if saved.quantiles is not None:
        quantiles = unpack_array("quantiles", sorted(saved.quantiles), len(saved.quantiles))
    return ErrorModel(variance, quantiles, saved.inflation, saved.rho, saved.last_error)


def _pack_estimate(estimate: LinearEstimate) -> schema.SavedLinearEstimate:
    leverage_root, remainders = estimate.leverage_root, estimate.remainders
    return schema.SavedLinearEstimate(
        intercept=float(estimate.intercept),
        slopes=estimate.slopes.tolist(),
        centres=estimate.centres.tolist(),
        centered_intercept=float(estimate.centered_intercept),
        covariance_root=pack_matrix(estimate.covariance_root),
        leverage_root=None if leverage_root is None else leverage_root.tolist(),
        sigma=schema.pack_number(estimate.sigma),
        df=float(estimate.df),
        remainders=None if remainders is None else remainders.tolist(),
    )


def _unpack_estimate(saved: schema.SavedLinearEstimate, column_count: int) -> LinearEstimate:
    root, remainders, size = saved.leverage_root, saved.remainders, column_count + 1
    return LinearEstimate(
        saved.intercept,
        unpack_array("slopes", saved.slopes, column_count),
        unpack_array("centres", saved.centres, column_count),
        saved.centered_intercept,
        covariance_root=unpack_array("covariance_root", saved.covariance_root, size, 2),
        leverage_root=None if root is None else unpack_array("leverage_root", root, size, 2),
        sigma=float(saved.sigma),
        df=saved.df,
        remainders=None if remainders is None else unpack_array("remainders", remainders, size),
    )


def _pack_relation(relation: Relation) -> schema.SavedRelation:
    """Save the coefficients of the local basis, which the terms and the ranges determine.

    Those of the terms themselves would lose the curve to rounding far from the origin.
    """
    estimate, basis, correction = relation.estimate, relation.basis, None
    if (given := estimate.bias_correction) is not None:
        correction = schema.SavedBiasCorrection(given.bias.tolist(), given.inflation)
    root = estimate.covariance_root
    return schema.SavedRelation(
        method=relation.method,
        equation=relation.equation(),
        variables=list(relation.variables),
        terms=[term.to_list() for term in basis.term_set.terms],
        ranges=basis.ranges,
        side=relation.side,
        coefficients=estimate.theta.tolist(),
        covariance_root=None if root is None else root.tolist(),
        bias_correction=correction,
        noise=estimate.noise.tolist(),
        n=relation.n,
        statistics=schema.pack_numbers(relation.statistics),
        notes=schema.pack_messages(relation.notes),
    )


def _unpack_relation(saved: schema.SavedRelation) -> Relation:
    variables, terms = tuple(saved.variables), tuple(map(parse_tree, saved.terms))
    used = {name for term in terms for name in term.iterate_columns()}
    if len(set(variables)) < len(variables) or not used <= set(variables):
        raise DataError("invalid_file", t"its terms and its variables do not match")
    term_set, size = TermSet(variables, terms), len(terms) + 1
    unpack_array("ranges", saved.ranges, len(variables) + len(term_set.functions))
    for atom, span in zip(term_set.atoms, saved.ranges, strict=False):
        validate_range(atom, span, term_set.degree)
    if not saved.statistics.keys() >= RELATION_STATISTICS or saved.n < len(terms):
        raise DataError("invalid_file", t"its statistics are incomplete")
    if not any(saved.coefficients[1:]) or (saved.side and saved.side[0] >= size):
        raise DataError("invalid_file", t"its coefficients describe no relation")
    root, correction = None, None
    if saved.covariance_root is not None:
        root = unpack_array("covariance_root", saved.covariance_root, size, 2)
        if not root.size:
            raise DataError("invalid_file", t"its covariance is empty")
    if (given := saved.bias_correction) is not None:
        correction = BiasCorrection(unpack_array("bias", given.bias, size), given.inflation)
    estimate = SavedEstimate(
        unpack_array("coefficients", saved.coefficients, size),
        saved.n,
        validate_noise(saved.noise, variables),
        schema.unpack_numbers(saved.statistics),
        root,
        correction,
        schema.unpack_messages(saved.notes),
    )
    side = None if saved.side is None else FixedSide(*saved.side)
    method = validate_choice("method", saved.method, METHOD_TITLES)
    return Relation(method, LocalBasis(term_set, saved.ranges), estimate, side)
