"""Child workers over gRPC. `protos/fedexec/v1/wire.proto` is the protocol."""

from fedexec.rpc._certificates import issue
from fedexec.rpc._credentials import Address, Credentials
from fedexec.rpc._dialling import dial_workers
from fedexec.rpc._fleet import Fleet
from fedexec.rpc._identity import Role
from fedexec.rpc._lobby import Lobby
from fedexec.rpc._remote import RemoteExecutor
from fedexec.rpc._site import Site, composed
from fedexec.rpc._worker import Worker

__all__ = [
    "Address",
    "Credentials",
    "Fleet",
    "Lobby",
    "RemoteExecutor",
    "Role",
    "Site",
    "Worker",
    "composed",
    "dial_workers",
    "issue",
]
