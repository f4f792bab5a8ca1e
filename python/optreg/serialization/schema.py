"""The current format of a saved file, and how its values are encoded.

These records are the only source of the keys in a file, and share no class with the rest of the
package. A released key never changes: rename the attribute, and keep the key in `field(name=...)`.
Any other change needs a new `FORMAT_VERSION` and a step in `migrations`.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, field
from numpy.typing import ArrayLike

from optreg._utils.arrays import Matrix
from optreg.exceptions import DataError, Message

FORMAT_VERSION = 2
# The code of a note that was saved without one.
UNKNOWN_CODE = "unknown"

# JSON has no NaN or infinity.
Number = float | Literal["nan", "inf", "-inf"]
# An expression as nested lists, which `parse_tree` validates.
Tree = list[Any]
PositiveInteger = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
# The mean, the standard deviation, and the covariance with a fixed sequence.
SavedChecksum = tuple[float, float, float]


class Envelope(msgspec.Struct):
    format: Literal["optreg"]
    format_version: int
    kind: str
    written_by: str
    fit: msgspec.Raw


class Record(msgspec.Struct, forbid_unknown_fields=True):
    """A part of a file. A key that this version does not know is an error, never ignored."""


class SavedMessage(Record):
    code: str
    text: str
    fields: dict[str, bool | int | float | str] = {}


class SavedFactor(Record):
    column: str
    levels: Annotated[tuple[str, ...], Meta(min_length=2)]
    coding: Literal["treatment", "sum", "full"]
    conditions: tuple[Tree, ...] = ()
    counts: tuple[PositiveInteger, ...] = ()


class SavedSpline(Record):
    label: str
    argument: Tree
    knots: Annotated[tuple[float, ...], Meta(min_length=2)]
    degree: Annotated[int, Meta(ge=1, le=10)]
    natural: bool


class SavedPower(Record):
    base: Tree
    power: Annotated[int, Meta(ge=1, le=1000)]


class SavedTerm(Record):
    name: str
    powers: list[SavedPower]
    factors: list[SavedFactor]
    aliased: tuple[Index, ...] = ()
    splines: tuple[SavedSpline, ...] = ()
    indicators: tuple[str, ...] = ()
    # Each has a constant, a weight for each column by name, and a tolerance.
    relations: tuple[tuple[float, tuple[tuple[str, float], ...], float], ...] = ()
    # The centres, and pairs of exponents and a multiplier.
    polynomial: tuple[tuple[float, ...], tuple[tuple[tuple[int, ...], float], ...]] | None = None
    powers_label: str | None = None


class SavedSpec(Record):
    response: Tree
    invertible: bool
    intercept: bool
    terms: list[SavedTerm]
    inputs: tuple[str, ...]
    ranges: dict[str, tuple[float, float]]
    weight_column: str | None
    # The scale and the ceiling of predictions, if they have any.
    adjustment: tuple[float | None, float | None] | None = None
    offset: Tree | None = None
    fills: dict[str, float | str] = {}
    dates: tuple[str, ...] = ()


class SavedVariance(Record):
    spec: SavedSpec = field(name="blueprint")
    coefficients: list[float]
    limits: tuple[float, float]


class SavedErrorModel(Record):
    variance: SavedVariance | None = None
    quantiles: Annotated[list[float], Meta(min_length=2)] | None = None
    inflation: Annotated[float, Meta(gt=0)] = 1.0
    rho: Annotated[float, Meta(gt=-1, lt=1)] = 0.0
    last_error: float | None = None


class SavedLinearEstimate(Record):
    intercept: float
    slopes: list[float]
    centres: list[float]
    centered_intercept: float = field(name="level")
    covariance_root: list[list[Number]]
    leverage_root: list[list[float]] | None
    sigma: Number
    df: Annotated[float, Meta(ge=0)]
    remainders: list[float] | None = None


class SavedTables(Record, omit_defaults=True):
    # Of least squares, in one row.
    effects: list[list[Number]] | None = None
    # Of ridge regression, with a column per penalty.
    path: list[list[Number]] | None = None
    coefficient_path: list[list[Number]] | None = None


class SavedModel(Record):
    estimator: str
    standard_errors: Literal["classical", "hc3", "newey_west"]
    spec: SavedSpec = field(name="blueprint")
    estimate: SavedLinearEstimate
    n: PositiveInteger
    statistics: dict[str, Number]
    selected: bool
    adapted: bool
    penalty_tuned: bool
    notes: list[SavedMessage]
    remarks: list[SavedMessage]
    tables: SavedTables
    error_model: SavedErrorModel = field(name="error_law")
    # Checksums of the row indices, the observed and the transformed response, and the weights;
    # the standard deviation of each column; and the leave-one-out RMSE.
    fingerprint: tuple[
        SavedChecksum | None, SavedChecksum, SavedChecksum, SavedChecksum, list[float], float | None
    ] = field(name="footprint")
    # Text for a report to show, which is never executed.
    call: str | None


class SavedMultiResponse(Record):
    models: Annotated[list[SavedModel], Meta(min_length=1)]
    residual_covariance: list[list[Number]]


class SavedBiasCorrection(Record):
    bias: list[float]
    inflation: Annotated[float, Meta(ge=1)]


class SavedRelation(Record):
    method: str
    # For the reader of the file; loading does not use it.
    equation: str
    variables: Annotated[list[str], Meta(min_length=1)]
    terms: Annotated[list[Tree], Meta(min_length=1)]
    ranges: list[tuple[float, float]]
    side: tuple[Index, bool] | None
    coefficients: list[float]
    covariance_root: list[list[float]] | None
    bias_correction: SavedBiasCorrection | None = field(name="allowance")
    noise: list[float]
    n: Annotated[int, Meta(ge=2, le=2**53)]
    statistics: dict[str, Number]
    notes: list[SavedMessage]


# The record that each value of `Envelope.kind` stands for.
KINDS: dict[str, type[Record]] = {
    "implicit": SavedRelation,
    "model": SavedModel,
    "several": SavedMultiResponse,
}


def pack_number(value: float) -> Number:
    if math.isfinite(value):
        return float(value)
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"


def pack_numbers(values: Mapping[str, float]) -> dict[str, Number]:
    return {name: pack_number(value) for name, value in values.items()}


def unpack_numbers(values: Mapping[str, Number]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


def pack_matrix(values: Matrix) -> list[list[Number]]:
    rows: list[list[Any]] = values.tolist()
    return rows if np.isfinite(values).all() else [list(map(pack_number, row)) for row in rows]


def unpack_array(key: str, values: ArrayLike | list[Any], length: int, ndim: int = 1) -> Matrix:
    array = np.array(values, dtype=np.float64)
    if len(array) != length:
        raise DataError("invalid_file", t"{key} has {len(array)} entries where {length} are needed")
    return array.reshape(length, 0) if array.ndim < ndim else array


def pack_messages(messages: Iterable[str]) -> list[SavedMessage]:
    """Keep each message's code, and those of its fields that JSON represents exactly."""

    def is_json_scalar(value: object) -> bool:
        return type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))

    def pack_message(message: str) -> SavedMessage:
        if not isinstance(message, Message):
            return SavedMessage(UNKNOWN_CODE, str(message))
        fields = {name: value for name, value in message.fields.items() if is_json_scalar(value)}
        return SavedMessage(message.code, str.__str__(message), fields)

    return list(map(pack_message, messages))


def unpack_messages(saved: Iterable[SavedMessage]) -> list[str]:
    return [Message(each.code, each.text, **each.fields) for each in saved]
