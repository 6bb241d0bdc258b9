"""Ways to combine the clients' updates, written with the public language only."""

from fedexec.aggregators._aggregator import Aggregator, Privacy
from fedexec.aggregators._clipping import adaptively_clipped, clipped
from fedexec.aggregators._mean import mean
from fedexec.aggregators._private import dp_mean
from fedexec.aggregators._quantized import quantized
from fedexec.aggregators._robust import krum, median, trimmed_mean

__all__ = [
    "Aggregator",
    "Privacy",
    "adaptively_clipped",
    "clipped",
    "dp_mean",
    "krum",
    "mean",
    "median",
    "quantized",
    "trimmed_mean",
]
