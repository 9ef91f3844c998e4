import pickle

import msgpack
import numpy as np
import pytest

from shardline.cluster.links.wire import Submit, decode, encode
from shardline.cluster.tokens import Dry, SamplingParams, TokenRequest


def test_a_request_comes_back_equal():
    params = SamplingParams(2**64 - 1, logit_bias=((3, -1.5),), dry=Dry(0.8, breakers=(1, 2)))
    message = Submit(7, 2, TokenRequest("é", (1, 2), 9, params, scope=b"\xff", timeout=1.5))
    assert decode(encode(message)) == message


@pytest.mark.parametrize(
    "array", [np.arange(24, dtype=np.float32).reshape(4, 6)[:, ::2], np.zeros((3, 0), np.uint32)]
)
def test_an_array_comes_back_writable_with_its_type_and_shape(array):
    copy = decode(encode(array))
    np.testing.assert_array_equal(copy, array, strict=True)
    assert copy.flags.writeable and copy.flags.c_contiguous


def test_only_the_listed_types_travel():
    with pytest.raises(TypeError):
        encode(object())
    for tagged in ({"print": ["hello"]}, {"array": ["O", [1], pickle.dumps(1)[:8].ljust(8)]}):
        with pytest.raises((KeyError, ValueError)):
            decode(msgpack.packb(tagged))
