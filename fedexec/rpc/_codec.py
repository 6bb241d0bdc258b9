"""Frames and their tensors, to bytes and back. Nothing in here trusts what it reads."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from google.protobuf.message import DecodeError

from fedexec.language._arrays import HostArray, aligned_zeros, read_only
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._errors import Refused

CHUNK_BYTES = 1 << 20
LARGEST_FRAME = 32 << 20
MOST_TENSORS = 100_000
MOST_AXES = 32

Admit = Callable[[list[int], Callable[[], list[Any]]], object]
"""As `MemoryBudget.admit`."""

_SMALLEST_NARROWED = 64  # values
_DATA_TAG = pb.Frame.DATA_FIELD_NUMBER << 3 | 2
_DTYPES = {
    scalar.dtype.name: scalar.dtype
    for scalar in vars(jnp).values()
    if isinstance(scalar, type(jnp.float32)) and scalar.dtype.kind in "biufcV"
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Malformed(Refused):
    """The stream cannot be followed any further."""


def describe(array: HostArray, spare_rows: int = 0) -> pb.Tensor:
    return pb.Tensor(dtype=_NAMES[array.dtype], shape=array.shape, size=array.nbytes, spare_rows=spare_rows)


def narrowest(array: Any) -> HostArray:
    """A large array of integers in the narrowest dtype of its kind that holds it. Any other as it is."""
    data = np.asarray(array)
    if data.dtype.kind not in "iu" or data.size < _SMALLEST_NARROWED:
        return data
    least, most = data.min(), data.max()
    limits = [np.iinfo(f"{data.dtype.kind}{size}") for size in (1, 2, 4, 8)]
    return data.astype(next(limit.dtype for limit in limits if limit.min <= least and most <= limit.max), copy=False)


def encode(frame: pb.Frame, arrays: Sequence[HostArray]) -> Iterator[bytes]:
    """`frame` lists the tensors already. `data` is appended by hand, since protobuf would copy it twice more."""
    head, parts, room = frame.SerializeToString(), list[Any](), CHUNK_BYTES
    for array in arrays:
        rest = _bytes_of(np.ascontiguousarray(array))
        while len(rest) > room:
            yield b"".join([head, _data_header(CHUNK_BYTES), *parts, rest[:room]])
            head, parts, rest, room = b"", [], rest[room:], CHUNK_BYTES
        parts.append(rest)
        room -= len(rest)
    yield b"".join([head, _data_header(CHUNK_BYTES - room), *parts])


class Decoder:
    """Reads from gRPC's messages: a frame, and then its tensors or, to refuse them, the next frame."""

    def __init__(self, messages: Iterator[bytes]) -> None:
        self._messages = messages

    def next_frame(self) -> pb.Frame:
        """Raises `StopIteration` at the end of the stream."""
        while _chunk(message := next(self._messages)) is not None:
            pass  # the rest of a refused frame
        try:
            return pb.Frame.FromString(message)
        except DecodeError as error:
            raise Malformed(f"A frame is malformed, or nested too deeply: {error}") from None

    def tensors(self, frame: pb.Frame, admit: Admit) -> list[HostArray]:
        if len(frame.tensors) > MOST_TENSORS:
            raise Refused(f"{len(frame.tensors):,} tensors in one plan are over the limit of {MOST_TENSORS:,}")
        kinds = [_checked(tensor) for tensor in frame.tensors]
        arrays: list[HostArray] = []

        def allocate() -> list[Any]:
            arrays.extend([aligned_zeros(shape, dtype) for shape, dtype in kinds])
            return [array.base for array in arrays]

        admit([math.prod(shape) * dtype.itemsize for shape, dtype in kinds], allocate)
        data = memoryview(frame.data)
        for array, tensor in zip(arrays, frame.tensors, strict=True):
            target = _bytes_of(array)[: tensor.size]
            while len(target) > len(data):
                target[: len(data)] = data
                target, following = target[len(data) :], _chunk(next(self._messages))
                if following is None:
                    raise Malformed("A tensor has fewer bytes than its shape needs")
                data = following
            target[:], data = data[: len(target)], data[len(target) :]
        if len(data):
            raise Refused("The tensors have more bytes than their shapes need")
        return [read_only(array) for array in arrays]


def _checked(tensor: pb.Tensor) -> tuple[tuple[int, ...], Any]:
    """The shape with its spare rows, and the dtype."""
    shape, dtype = tuple(tensor.shape), _DTYPES.get(tensor.dtype)
    if dtype is None or len(shape) > MOST_AXES:
        raise Refused(
            f"A tensor needs a numeric dtype and at most {MOST_AXES} axes: {tensor.dtype[:20]!r}, {len(shape)}"
        )
    if math.prod(shape) * dtype.itemsize != tensor.size or (tensor.spare_rows and not shape):
        raise Refused(f"A tensor's shape, {dtype}{list(shape)}, does not match its {tensor.size} bytes")
    shape = (shape[0] + tensor.spare_rows, *shape[1:]) if shape else ()
    if math.prod(filter(None, shape)) >> 56:
        raise Refused(f"A tensor's shape, {list(shape)}, is too large")
    return shape, dtype


def _bytes_of(array: HostArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _data_header(size: int) -> bytes:
    """The tag, and the size as a varint that is padded to three bytes."""
    return bytes([_DATA_TAG, size & 127 | 128, size >> 7 & 127 | 128, size >> 14])


def _chunk(message: bytes) -> memoryview | None:
    """The data, if `message` is a frame with nothing else."""
    if not message or message[0] != _DATA_TAG:
        return None
    if len(message) <= CHUNK_BYTES + 4 and message[:4] == _data_header(max(len(message) - 4, 0)):
        return memoryview(message)[4:]
    try:
        return memoryview(pb.Frame.FromString(message).data)
    except DecodeError as error:
        raise Malformed(f"A chunk is malformed: {error}") from None
