"""Every kernel compiles for each supported GPU generation, and keeps its data in registers."""

from itertools import cycle

import pytest
from emulation.nvrtc import compile_module
from op_cases import make_heads

from shardline.kernels.cuda.attention import attention_module
from shardline.kernels.cuda.pages import Modes, pages_module
from shardline.kernels.cuda.products import ROWS, STATIC_SHARED, Block, product_module
from shardline.kernels.cuda.sampler import SAMPLE
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.cuda.weights import weights_module
from shardline.kernels.formats import FORMATS

LAYOUTS = list(dict.fromkeys(format.layout for format in FORMATS.values()))
Q4_K, Q6_K = FORMATS["Q4_K"].layout, FORMATS["Q6_K"].layout


def product(first, second, rows, gated=False):
    block = Block(rows <= 4, max(1, rows // 8), 8, 1, Tuning().stages)
    return product_module(first, second, gated, first.dense == "bfloat16", block)


def attention(heads, modes=Modes.DIRECT_MODES):
    return attention_module(make_heads(*heads), modes, Tuning())


MODULES = {
    "weights": [weights_module(layout) for layout in LAYOUTS],
    "products": [
        *(product(layout, layout, rows) for layout, rows in zip(LAYOUTS, cycle([64, 1]))),
        *(product(Q4_K, Q6_K, rows) for rows in (1, 16, 32, 64)),
        *(product(Q4_K, Q4_K, rows, gated=True) for rows in (1, 8)),
    ],
    "attention": [
        attention((32, 8, 128)),
        attention((15, 5, 64)),
        attention((16, 1, 64), Modes.ANY_MODE),
        attention((2, 2, 32), Modes.WIDE_MODES),
    ],
    "others": [ROWS, SAMPLE, pages_module(256)],
}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("family", MODULES)
def test_kernels_compile_without_spills(family, architecture):
    for module in MODULES[family]:
        _, kernels = compile_module(module, architecture)
        assert len(kernels) == module.source().count("\nKERNEL(")
        assert not any(kernel.local_bytes for kernel in kernels.values()), (module, kernels)
        if family == "products":
            assert kernels["product"].shared_bytes <= STATIC_SHARED
