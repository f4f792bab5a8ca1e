"""Implicit regression: relations among variables that are all measured with error."""

from optreg.implicit.conic import Conic
from optreg.implicit.fitting import Selection, fit, select
from optreg.implicit.relation import Relation, Separation, TermTest
from optreg.implicit.wooten import Constancy, Rotations, constancy, general, non_response, rotations

__all__ = [
    "Conic",
    "Constancy",
    "Relation",
    "Rotations",
    "Selection",
    "Separation",
    "TermTest",
    "constancy",
    "fit",
    "general",
    "non_response",
    "rotations",
    "select",
]
