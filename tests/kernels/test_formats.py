import gguf
import numpy as np
import pytest

from shardline.kernels.formats import FORMATS
from shardline.kernels.quantize import quantized
from shardline.kernels.weights import Matrix

GGUF_FORMATS = [name for name in FORMATS if not name.startswith("APR")]


def matrix_of(name, raw, gain=1.0):
    form = FORMATS[name]
    columns = raw.shape[1] // form.block_bytes * form.block_values
    return Matrix(name, form.layout, len(raw), columns, lambda a, b: form.decode(raw[a:b]), gain)


def random_bytes(name, rows, columns):
    return np.random.default_rng(1).integers(0, 256, (rows, FORMATS[name].nbytes(columns)), np.uint8)


@pytest.mark.parametrize("name", GGUF_FORMATS)
@pytest.mark.parametrize(("rows", "columns"), [(1, 256), (37, 768)])
def test_any_bytes_decode_as_the_gguf_package_decodes_them(name, rows, columns):
    raw = random_bytes(name, rows, columns)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, gguf.GGMLQuantizationType[name])
        np.testing.assert_array_equal(matrix_of(name, raw).values(), expected)


def test_apr_q4_pairs_neighbours_low_nibble_first():
    block = np.float16(0.5).tobytes() + bytes([0xF0, 0x79] + [0x88] * 13 + [0x1A])
    values = matrix_of("APR_Q4", np.frombuffer(block * 6, np.uint8).reshape(2, -1)).values()
    assert values.tolist() == [[-4, 3.5, 0.5, -0.5, *[0] * 26, 1, -3.5] * 3] * 2


def test_apr_q8_is_int8_times_the_tensors_scale():
    raw = random_bytes("APR_Q8", 5, 96)
    expected = raw.view(np.int8) * np.float32(0.0123)
    np.testing.assert_array_equal(matrix_of("APR_Q8", raw, 0.0123).values(), expected)


@pytest.mark.parametrize("target", ["Q8_0", "Q4_0"])
def test_quantizing_rounds_as_the_gguf_package_does(target):
    rng = np.random.default_rng(2)
    weights = rng.normal(size=(64, 96)).astype(np.float32)
    weights[0] = 0
    weights[1:9] = rng.integers(-8, 9, (8, 96))  # peaks of both signs in one block
    weights[9:17] = rng.integers(-254, 255, (8, 96)) / 2  # halves
    weights[9:17, ::32] = 127
    kind = gguf.GGMLQuantizationType[target]
    matrix = quantized(matrix_of("F32", weights.view(np.uint8)), target)
    np.testing.assert_array_equal(matrix.values(), gguf.dequantize(gguf.quantize(weights, kind), kind))


@pytest.mark.parametrize(("name", "target"), [("Q4_K", "Q4_0"), ("Q6_K", "Q8_0"), ("Q8_0", "Q8_0")])
def test_quantizing_never_widens(name, target):
    matrix = matrix_of(name, random_bytes(name, 2, 256))
    assert quantized(matrix, target) is matrix
