"""Encoders and decoders of every mode, as array code over a stack of tiles.

`xp` is NumPy or CuPy. This is the definition that the back ends' own tile decoders and M0 encoders follow.
"""

from typing import Any

from shardline.config.modes import Mode, Scheme
from shardline.kernels.pages.layout import (
    KEYS,
    LUT_ENTRIES,
    SKETCH_RANK,
    TURBO3_LEVELS,
    fields,
    hadamard,
    tile_bytes,
    tile_shape,
)

Array = Any
_LLOYD_STEPS = 4


def encode(xp: Any, tiles: Array, mode: Mode, kind: int, bases: Array = None) -> Array:
    """float32 [n, depth, width] to uint8 [n, tile bytes]. M4 takes each tile's basis."""
    head_size = tiles.shape[1 if kind == KEYS else 2]
    parts = _split(xp, tiles, mode, kind, bases)
    data = xp.zeros((len(tiles), tile_bytes(mode, kind, head_size)), xp.uint8)
    for name, field in fields(mode, kind, head_size).items():
        part = _pack(xp, parts["codes"], mode.bits) if name == "words" else parts[name].astype(field.dtype)
        data[:, field.offset : field.end] = xp.ascontiguousarray(part).reshape(len(tiles), -1).view(xp.uint8)
    return data


def decode(xp: Any, data: Array, mode: Mode, kind: int, head_size: int, bases: Array = None) -> Array:
    """uint8 [n, tile bytes] to float32 [n, depth, width]."""
    parts = {}
    for name, field in fields(mode, kind, head_size).items():
        part = data[:, field.offset : field.end].copy().view(field.dtype).reshape(-1, *field.shape)
        parts[name] = part if name == "words" else part.astype(xp.float32)
    scheme = mode.scheme
    if "floats" in parts:
        return parts["floats"]
    scale = parts["scale"][:, :, None]
    rows = tile_shape(kind, head_size)[0] if scheme == Scheme.INT8 else scale.shape[1]
    codes = _unpack(xp, parts["words"], mode.bits, rows)
    if scheme == Scheme.INT8:
        return (codes.astype(xp.float32) - 128) * (scale.swapaxes(1, 2) if kind == KEYS else scale)
    if scheme == Scheme.LUT:
        return scale * _look_up(xp, parts["table"], codes)
    if scheme == Scheme.TURBO3:
        values = scale * xp.asarray(TURBO3_LEVELS, xp.float32)[codes]
        return xp.asarray(hadamard(head_size)) @ values if kind == KEYS else values
    values = scale * (codes.astype(xp.float32) - _half(mode.bits))
    if "centre" in parts:
        values += parts["centre"][:, :, None]
    if "mean" in parts:
        basis = parts["basis"] if scheme == Scheme.SKETCH else bases
        return parts["mean"][:, :, None] + basis.swapaxes(1, 2) @ values
    return values


def _split(xp: Any, tiles: Array, mode: Mode, kind: int, bases: Array) -> dict[str, Array]:
    scheme = mode.scheme
    if scheme in (Scheme.FLOAT16, Scheme.FLOAT32):
        return {"floats": tiles}
    if scheme in (Scheme.AFFINE, Scheme.SYMMETRIC):
        return _fit_uniform(xp, tiles, mode.bits, affine=scheme == Scheme.AFFINE)
    if scheme == Scheme.INT8:
        scale = _as_stored(xp, abs(tiles).max(axis=1 if kind == KEYS else 2, keepdims=True) / 127)
        return {"codes": xp.clip(xp.rint(tiles * _inverse(xp, scale)), -127, 127) + 128, "scale": scale}
    if scheme in (Scheme.SKETCH, Scheme.PROJECT):
        return _fit_low_rank(xp, tiles, mode, bases)
    if scheme == Scheme.TURBO3 and kind == KEYS:  # values were rotated when they were written
        tiles = xp.asarray(hadamard(tiles.shape[1])) @ tiles
    scale = _as_stored(xp, xp.sqrt((tiles * tiles).mean(axis=2, keepdims=True)))
    unit = tiles * _inverse(xp, scale)
    if scheme == Scheme.TURBO3:
        return {"codes": _nearest(xp, unit, xp.asarray([TURBO3_LEVELS], xp.float32)), "scale": scale}
    table = _fit_table(xp, unit, 1 << mode.bits)
    repeats = LUT_ENTRIES >> mode.bits
    return {"codes": _nearest(xp, unit, table), "scale": scale, "table": xp.tile(table, (1, repeats))}


def _fit_uniform(xp: Any, tiles: Array, bits: int, affine: bool) -> dict[str, Array]:
    """Cut each row's range into 2^bits equal cells, then scale the levels so that the row is not shrunk.

    A least-squares scale would have less error, but it pulls every value toward the mean, and attention does
    not average that away as it does noise.
    """

    def mean(values: Array) -> Array:
        return values.mean(axis=2, keepdims=True)

    low, high = tiles.min(axis=2, keepdims=True), tiles.max(axis=2, keepdims=True)
    if not affine:
        high = xp.maximum(high, -low)
        low = -high
    middle, count = (high + low) / 2, 1 << bits
    codes = xp.clip(xp.rint((tiles - middle) * _inverse(xp, high - low) * count + _half(bits)), 0, count - 1)
    level, value = codes - _half(bits), tiles - middle
    mean_level, mean_value = (mean(level), mean(value)) if affine else (0, 0)
    variance = mean(value * value) - mean_value * mean_value
    scale = _as_stored(xp, variance * _inverse(xp, mean(level * value) - mean_level * mean_value))
    return {"codes": codes, "scale": scale, "centre": middle + mean_value - scale * mean_level}


def _fit_low_rank(xp: Any, tiles: Array, mode: Mode, bases: Array) -> dict[str, Array]:
    mean = _as_stored(xp, tiles.mean(axis=2, keepdims=True))
    rest = tiles - mean
    if mode.scheme == Scheme.SKETCH:  # the eigenvectors of this Gram matrix are the page's SVD basis
        gram = xp.nan_to_num(rest @ rest.swapaxes(1, 2), posinf=0, neginf=0)
        bases = _as_stored(xp, xp.linalg.eigh(gram)[1][:, :, -SKETCH_RANK:].swapaxes(1, 2))
    return _fit_uniform(xp, bases @ rest, mode.bits, affine=True) | {"mean": mean, "basis": bases}


def _fit_table(xp: Any, unit: Array, count: int) -> Array:
    ordered = xp.sort(unit.reshape(len(unit), -1), axis=1)
    table = ordered[:, (2 * xp.arange(count) + 1) * ordered.shape[1] // (2 * count)]
    table *= 1.4  # quantiles crowd the middle, and Lloyd's steps are slow to spread them
    for _ in range(_LLOYD_STEPS):
        codes = _nearest(xp, ordered[:, None], table)[:, 0]
        for level in range(count):
            members = (codes == level).sum(axis=1)
            total = (ordered * (codes == level)).sum(axis=1)
            table[:, level] = xp.where(members > 0, total / xp.maximum(members, 1), table[:, level])
    return _as_stored(xp, table)


def _nearest(xp: Any, values: Array, table: Array) -> Array:
    codes = xp.zeros(values.shape, xp.uint8)
    for level in range(1, table.shape[1]):
        codes += values > ((table[:, level - 1] + table[:, level]) / 2)[:, None, None]
    return codes


def _look_up(xp: Any, table: Array, codes: Array) -> Array:
    return table[xp.arange(len(table))[:, None, None], codes]


def _pack(xp: Any, codes: Array, bits: int) -> Array:
    count, rows, width = codes.shape
    codes = xp.nan_to_num(codes.astype(xp.float32)).astype(xp.uint32)
    words = xp.zeros((count, -(-rows * bits // 32), width), xp.uint32)
    for row in range(rows):
        word, shift = divmod(row * bits, 32)
        words[:, word] |= codes[:, row] << shift
        if shift + bits > 32:
            words[:, word + 1] |= codes[:, row] >> (32 - shift)
    return words


def _unpack(xp: Any, words: Array, bits: int, rows: int) -> Array:
    start = xp.arange(rows) * bits
    first, last = words[:, start // 32], words[:, (start + bits - 1) // 32]
    pairs = first.astype(xp.uint64) | last.astype(xp.uint64) << xp.uint64(32)
    return (pairs >> (start % 32).astype(xp.uint64)[:, None]).astype(xp.int32) & (1 << bits) - 1


def _half(bits: int) -> float:
    return ((1 << bits) - 1) / 2


def _as_stored(xp: Any, values: Array) -> Array:
    return values.astype(xp.float16).astype(xp.float32)


def _inverse(xp: Any, values: Array) -> Array:
    return (values > 0) / xp.maximum(values, 1e-30)
