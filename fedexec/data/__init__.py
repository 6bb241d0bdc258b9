"""Federated datasets, and ways to read, divide and make them."""

from fedexec.data._dataset import FederatedDataset
from fedexec.data._load import load
from fedexec.data._saved import save
from fedexec.data._splits import split_dirichlet, split_iid, split_labels, split_quantity, split_shards
from fedexec.data._synthetic import synthetic
from fedexec.data.readers._idx import read_idx
from fedexec.data.text._sentencepiece import SentencePiece
from fedexec.data.text._strings import decode_strings
from fedexec.data.text._tokens import Tokens

__all__ = [
    "FederatedDataset",
    "SentencePiece",
    "Tokens",
    "decode_strings",
    "load",
    "read_idx",
    "save",
    "split_dirichlet",
    "split_iid",
    "split_labels",
    "split_quantity",
    "split_shards",
    "synthetic",
]
