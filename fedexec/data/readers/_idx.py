"""The IDX format, in which MNIST and its relatives come."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from fedexec.language._arrays import HostArray
from fedexec.language._errors import DataError

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_LARGEST_BYTES = 64 << 30


def read_idx(path: str | os.PathLike[str]) -> HostArray:
    """The array in an IDX file, gzipped or not, of up to 64 GiB."""
    try:
        with Path(path).expanduser().open("rb") as raw:
            # Browsers unpack a download and keep its name, so the name says nothing.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            padding, code, rank = struct.unpack(">HBB", file.read(4))
            if padding or code not in _DTYPES:
                raise ValueError("it does not start with an IDX header")
            shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_DTYPES[code])
            size = math.prod(shape) * dtype.itemsize
            if size > _LARGEST_BYTES:
                raise ValueError(f"its header promises {size:,} bytes, which is over the limit of 64 GiB")
            data = bytearray()
            while len(data) <= size and (chunk := file.read(1 << 22)):
                data += chunk
            if len(data) != size:
                found = f"only {len(data):,}" if len(data) < size else "more"
                raise ValueError(f"its header promises {size:,} bytes of values, but it holds {found}")
            return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        reason = "it ends inside its header" if isinstance(error, struct.error) else getattr(error, "strerror", None)
        raise DataError(f"Cannot read {path} as IDX: {reason or error}.\nCheck the path, or fetch it again.") from error
