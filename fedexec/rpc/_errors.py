"""The failures that cross the wire, and which of them another worker could mend."""

from fedexec.language._errors import DataError, Error, WorkerError
from fedexec.rpc import _wire_pb2 as pb


class Refused(WorkerError):
    """A rule or a limit forbids it, so trying again is of no use."""


class Unavailable(WorkerError):
    """A worker cannot be reached, was lost, or is stopping."""


class Late(Unavailable):
    """A worker did not answer within the call's timeout."""


class NoSuchDataset(DataError):
    pass


_CLASSES: dict[pb.Failure.Kind, type[Error]] = {
    pb.Failure.REFUSED: Refused,
    pb.Failure.UNAVAILABLE: Unavailable,
    pb.Failure.NO_SUCH_DATASET: NoSuchDataset,
    pb.Failure.DATA: DataError,
}


def as_failure(error: BaseException) -> pb.Failure:
    kind = next((kind for kind, known in _CLASSES.items() if isinstance(error, known)), pb.Failure.FAILED)
    message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return pb.Failure(kind=kind, message=message[:4000].encode(errors="replace").decode())


def as_error(failure: pb.Failure, subject: str) -> Error:
    return _CLASSES.get(failure.kind, WorkerError)(f"{subject}: {failure.message}")
