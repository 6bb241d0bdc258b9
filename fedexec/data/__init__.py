"""Federated datasets, and ways to read, divide and make them."""

from fedexec.data._dataset import FederatedDataset
from fedexec.data._idx import read_idx
from fedexec.data._load import load
from fedexec.data._splits import split_dirichlet, split_iid
from fedexec.data._synthetic import synthetic

__all__ = ["FederatedDataset", "load", "read_idx", "split_dirichlet", "split_iid", "synthetic"]
