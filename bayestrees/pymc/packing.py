"""One draw of a term as a vector of integers, which PyMC can record like any variable.

The vector starts with the sum at a few training rows, so that PyMC's own R-hat monitors those. The
rest has no meaningful R-hat. It is XORed with one random word per draw, which makes each entry
independent from draw to draw. A vector of zeros stands for no trees yet.

Format 1 is a header and the soft trees' splits. Format 2 adds a trailer with the arrays of other
terms, whose last word is its length.
"""

import json
import zlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayestrees.data.design import Design
from bayestrees.errors import InputError
from bayestrees.terms.base import TermDraws
from bayestrees.terms.registry import PredictorDraws, deserialize_term
from bayestrees.terms.soft_trees.draws import SPLIT, TreeDraws

N_MONITORED = 8
_MONITORED_UNIT = 2.0**-30
_HEADER = np.dtype(
    [
        ("mask", "<i8"),  # 0 before the XOR
        ("checksum", "<u4"),  # of everything after it
        ("format", "<u4"),
        ("table_checksum", "<u4"),  # of the columns' levels and scales
        ("n_splits", "<u4"),
        ("mean", "<f8"),
        ("scale", "<f8"),
        ("offset", "<f8"),
    ]
)
_CHECKSUM_START = 12  # bytes
_HEADER_WORDS, _SPLIT_WORDS = _HEADER.itemsize // 8, SPLIT.itemsize // 8
# The prior is truncated at this many splits in a draw. It expects 1.5 per tree.
_SPLITS_PER_TREE, _EXTRA_SPLITS = 8, 24


class LocationScale(NamedTuple):
    """The prior mean and standard deviation of a term, which is mean + scale * its predictor."""

    mean: float
    scale: float


class PackedDraw(NamedTuple):
    draw: PredictorDraws
    prior: LocationScale
    n_trees: int


def get_max_splits(n_trees: int) -> int:
    return _SPLITS_PER_TREE * n_trees + _EXTRA_SPLITS


def pack_draw(
    rng: np.random.Generator, content: PackedDraw, fit: np.ndarray, table_checksum: int
) -> np.ndarray:
    """`fit` is the draw's value at the training rows."""
    trees, other_terms = content.draw.trees, content.draw.terms[1:]
    body = np.zeros(_HEADER_WORDS + _SPLIT_WORDS * get_max_splits(content.n_trees), np.int64)
    body[_HEADER_WORDS:][: _SPLIT_WORDS * len(trees.splits)] = trees.splits.view(np.int64)
    if other_terms:
        body = np.append(body, _pack_trailer(other_terms))
    header, version = body[:_HEADER_WORDS].view(_HEADER), 2 if other_terms else 1
    header[0] = 0, 0, version, table_checksum, len(trees.splits), *content.prior, trees.offsets[0]
    header["checksum"] = zlib.crc32(body.tobytes()[_CHECKSUM_START:])
    monitored = fit[np.arange(N_MONITORED) * len(fit) // N_MONITORED] / _MONITORED_UNIT
    return np.append(monitored.astype(np.int64), body ^ rng.integers(2**63))


def unpack_draw(packed: np.ndarray, table_checksum: int, design: Design) -> PackedDraw:
    """Invert `pack_draw`. Kernels trust the indices, so those are validated here."""
    body = packed[N_MONITORED:] ^ packed[N_MONITORED]
    header = body[:_HEADER_WORDS].view(_HEADER).item()
    _, checksum, version, saved_table_checksum, n_splits, mean, scale, offset = header
    try:
        if checksum != zlib.crc32(body.tobytes()[_CHECKSUM_START:]) or version not in (1, 2):
            raise ValueError("wrong checksum or format")
        if saved_table_checksum == table_checksum:
            trailer_start = len(body) - (body[-1] if version == 2 else 0)
            slots = body[_HEADER_WORDS:trailer_start].view(SPLIT)
            splits = slots[:n_splits]
            trees = TreeDraws(splits, np.array([len(splits)]), np.array([offset], np.float32))
            trees.validate_indices(len(design.features))
            other_terms = _unpack_trailer(body[trailer_start:], design) if version == 2 else []
            n_trees = (len(slots) - _EXTRA_SPLITS) // _SPLITS_PER_TREE
            draw = PredictorDraws(1, (trees, *other_terms))
            return PackedDraw(draw, LocationScale(mean, scale), n_trees)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The stored trees are damaged ({error}). Their draws can be selected or thinned, but "
            "not averaged, converted to floats, or sampled by another step method."
        ) from error
    raise InputError(
        "These trees were sampled on another table. Build the model on the training table and "
        "then call set_data, or give BART the saved draws as `like=`."
    )


def _pack_trailer(terms: tuple[TermDraws, ...]) -> np.ndarray:
    """A line of JSON with the byte range of each array, then the arrays."""
    index: dict[str, dict[str, tuple[int, int]]] = {term.tag: {} for term in terms}
    data = b""
    for term in terms:
        for key, array in term.to_arrays().items():
            index[term.tag][key] = len(data), len(data) + array.nbytes
            data += array.tobytes()
    data = json.dumps(index).encode() + b"\n" + data
    words = np.frombuffer(data + bytes(-len(data) % 8), np.int64)
    return np.append(words, len(words) + 1)


def _unpack_trailer(words: np.ndarray, design: Design) -> list[TermDraws]:
    index, _, data = words.tobytes().partition(b"\n")

    def read_array(ranges: dict[str, list[int]], key: str, dtype: Any, *shape: int) -> np.ndarray:
        return np.frombuffer(data[slice(*ranges[key])], dtype).reshape(shape).copy()

    terms = json.loads(index).items()
    return [deserialize_term(tag, partial(read_array, ranges), 1, design) for tag, ranges in terms]
