"""The container of a model file: an uncompressed ZIP of a JSON manifest and raw arrays."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bayestrees.data.limits import MAX_MODEL_BYTES
from bayestrees.data.writing import atomic_write
from bayestrees.errors import InputError

FORMAT = 3
MANIFEST = "bayestrees.json"
_MAX_MANIFEST_BYTES = 256 * 1024**2
# The manifest comes first, so its name is at a fixed offset even in a truncated file.
_ZIP_SIGNATURE, _NAME_OFFSET = b"PK\x03\x04", 30

type FilePath = str | os.PathLike[str]


class ArrayStore(dict[str, bytes]):
    """A file's arrays by name, as little-endian bytes until their type and shape are known."""

    def read_array(self, name: str, dtype: DTypeLike, *shape: int) -> np.ndarray:
        """In native byte order. A length of -1 is inferred."""
        stored = np.frombuffer(self[name], np.dtype(dtype).newbyteorder("<"))
        return stored.astype(dtype).reshape(shape)

    def write_array(self, name: str, array: np.ndarray) -> None:
        self[name] = _to_bytes(array)


def _to_bytes(array: np.ndarray) -> bytes:
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def write_archive(path: FilePath, manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Replace `path` atomically. The same contents always give the same bytes."""
    text = json.dumps({"format": FORMAT, **manifest}, allow_nan=False).encode()
    with atomic_write(path) as temporary:
        with zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr(zipfile.ZipInfo(MANIFEST), text)
            for name, array in arrays.items():
                archive.writestr(zipfile.ZipInfo(name), _to_bytes(array))
        if (size := temporary.stat().st_size) > MAX_MODEL_BYTES or len(text) > _MAX_MANIFEST_BYTES:
            raise InputError(
                f"The model is too large to save: expected at most {MAX_MODEL_BYTES:,} bytes, "
                f"with {_MAX_MANIFEST_BYTES:,} of metadata; got {size:,} and {len(text):,}. "
                "Use fewer draws, trees or levels."
            )


def read_archive(path: FilePath) -> tuple[dict[str, Any], ArrayStore]:
    """The manifest and the arrays. Memory use is bounded by the file's size."""
    file = Path(path)
    if not file.is_file():
        raise InputError(f"{path} is not a file." if file.exists() else f"{path} does not exist.")
    if (size := file.stat().st_size) > MAX_MODEL_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_MODEL_BYTES:,} bytes; it has {size:,}.")
    if not is_model_file(file):
        raise InputError(f"{path} is not a bayestrees model file.")
    with reject_corruption(path), zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        require(
            all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)
            and sum(max(entry.file_size, entry.compress_size) for entry in entries) <= size,
            "its uncompressed size exceeds its file size",
        )
        require(archive.getinfo(MANIFEST).file_size <= _MAX_MANIFEST_BYTES, "oversized manifest")
        manifest = json.loads(archive.read(MANIFEST))
        version = manifest["format"]
        require(type(version) is int and version >= 1, f"expected `format` >= 1; got {version!r}")
        if version <= FORMAT:
            return manifest, ArrayStore({entry.filename: archive.read(entry) for entry in entries})
    raise InputError(
        f"{path} has the newer model format {version}, and this release reads up to {FORMAT}. "
        "Upgrade bayestrees."
    )


def is_model_file(path: Path) -> bool:
    """Whether a file starts as a model file does, truncated or not."""
    with path.open("rb") as file:
        header = file.read(_NAME_OFFSET + len(MANIFEST))
    return header.startswith(_ZIP_SIGNATURE) and header[_NAME_OFFSET:] == MANIFEST.encode()


def require(condition: Any, message: str) -> None:
    """Within `reject_corruption`, reject the file with `message` unless `condition` holds."""
    if not condition:
        raise ValueError(message)


@contextmanager
def reject_corruption(path: FilePath) -> Iterator[None]:
    """Convert any exception that a corrupt file causes to an InputError."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile alone raises seven unrelated types
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{path} is truncated or damaged: {cause[:200]}.") from error
