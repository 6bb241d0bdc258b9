"""Statistics over all clients' rows, written with the public language only.

Each takes a cohort, or one row for each client, and works alone or inside a computation. A NaN counts as missing.
`of(row)` picks what to measure, and the result has its structure, with a figure for every element.
"""

from fedexec.analytics._histogram import histogram
from fedexec.analytics._moments import Moments, count, mean, moments, variance
from fedexec.analytics._quantiles import quantiles

__all__ = ["Moments", "count", "histogram", "mean", "moments", "quantiles", "variance"]
