"""Ways to combine the clients' updates, written with the public language only."""

from fedexec.aggregators._aggregator import Aggregator
from fedexec.aggregators._mean import mean

__all__ = ["Aggregator", "mean"]
