"""Strings as rows of UTF-8 bytes, padded with zeros, which is how datasets hold them."""

from typing import Any

import numpy as np

from fedexec.language._arrays import HostArray
from fedexec.language._errors import DataError

_LARGEST_BYTES = 16 << 30


def encode_strings(strings: HostArray) -> HostArray:
    encoded = [item if isinstance(item, bytes) else item.encode(errors="surrogatepass") for item in strings.flat]
    width = max(max(map(len, encoded), default=0), 1)
    if width * len(encoded) > _LARGEST_BYTES:
        raise DataError(
            f"{len(encoded):,} strings, each padded to {width:,} bytes, are over the limit of 16 GiB.\n"
            "Leave that feature out with `columns`."
        )
    return np.array(encoded, f"S{width}").view(np.uint8).reshape(*strings.shape, width)


def decode_strings(rows: Any) -> Any:
    """The strings in a text feature: one for a vector of bytes, and nested lists for more axes."""
    array = np.asarray(rows)
    if array.dtype != np.uint8 or not array.ndim:
        raise DataError(f"decode_strings takes bytes as uint8, but got {array.dtype}{list(array.shape)}.")
    return (
        array.tobytes().rstrip(b"\0").decode(errors="replace") if array.ndim == 1 else list(map(decode_strings, array))
    )
