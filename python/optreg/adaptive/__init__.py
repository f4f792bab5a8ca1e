"""The adaptive workflow: fit, check the assumptions, rank the remedies, apply the best, and repeat.

Start with `loop`. In each round, `proposals` turns the failed checks of the current model into
changed configurations. `evaluator` builds the `features` of each, fits them (`estimation`) and
scores the fit (`scoring`). `result` turns the last model into an `AdaptiveRun`, with limits on
`extrapolation`. `workflow` has `adapt` itself, which also cross-validates the whole loop.
"""

from optreg.adaptive.result import AdaptiveRun
from optreg.adaptive.workflow import adapt

__all__ = ["AdaptiveRun", "adapt"]
