"""Arrays and a JSON manifest in one safetensors file, which appears whole or not at all and shows any damage.

Format 1: tensor `i` is array `i`, or its bytes along one more axis if safetensors lacks its dtype. The metadata has
`fedexec` (the format), `manifest`, `dtypes`, and `crc32`, which covers those two and every array's shape and bytes.
"""

import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from fedexec.language._arrays import HostArray
from fedexec.language._errors import DataError

FORMAT = 1


class Damaged(DataError):
    pass


def write_tensors(path: Path, manifest: Any, arrays: Sequence[HostArray]) -> None:
    tensors = {str(index): _storable(array) for index, array in enumerate(arrays)}
    texts = {"manifest": json.dumps(manifest), "dtypes": " ".join(array.dtype.name for array in arrays)}
    metadata = texts | {"fedexec": str(FORMAT), "crc32": _checksum(texts, list(tensors.values()))}
    partial = path.with_name(f"{path.name}.partial")
    try:
        safetensors.numpy.save_file(tensors, partial, metadata)
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise DataError(f"Cannot write {path}: {error}.") from error


def read_tensors(path: Path) -> tuple[Any, list[HostArray]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if int(metadata["fedexec"]) <= FORMAT:
                dtypes = metadata["dtypes"].split()
                tensors = [file.get_tensor(str(index)) for index in range(len(dtypes))]
                if _checksum(metadata, tensors) != metadata["crc32"]:
                    raise ValueError("its checksum does not match")
                return json.loads(metadata["manifest"]), list(map(_restored, tensors, map(jnp.dtype, dtypes)))
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise Damaged(f"{path} cannot be read ({error})") from error
    raise DataError(f"{path} has format {metadata['fedexec']}, and this fedexec reads up to {FORMAT}.\nUpgrade it.")


def leftovers(folder: Path) -> list[Path]:
    """Of writes that were killed. Newer versions of safetensors make a temporary file of their own."""
    return [*folder.glob("*.partial"), *folder.glob(".tmp*")]


def sync(path: Path) -> None:
    """Makes a file's contents, or a folder's names, outlast a power cut."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_native(dtype: Any) -> bool:
    return dtype.kind in "biu" or dtype.name in ("float16", "float32", "float64")


def _storable(array: HostArray) -> HostArray:
    array = np.asarray(array, order="C")
    return array if _is_native(array.dtype) else array[..., None].view(np.uint8)


def _restored(tensor: HostArray, dtype: Any) -> HostArray:
    return tensor if _is_native(dtype) else tensor.view(dtype)[..., 0]


def _checksum(texts: dict[str, str], tensors: list[HostArray]) -> str:
    value = zlib.crc32(repr((texts["manifest"], texts["dtypes"], [(x.shape, x.dtype.name) for x in tensors])).encode())
    for tensor in tensors:
        value = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"
