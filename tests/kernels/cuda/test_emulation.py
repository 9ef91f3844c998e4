"""The emulation notices the faults that it is there to find. Each is planted in the real source."""

from dataclasses import dataclass
from functools import partial

import cuda_cases
import op_cases
import pytest
from emulation import EmulatedGpu, KernelFault

from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.device import Module

CASES = op_cases.CASES | cuda_cases.CASES
PRODUCT = "product.cu", partial(cuda_cases.projection, formats=["Q4_0"], counts=(16,), columns=2048)
ATTENTION = "attention.cu", CASES["attention-grouped"]
SAMPLING = "sample.cu", CASES["pending-steps"]
FAULTS = {
    "no wait for a copy": (*PRODUCT, "await_copies<STAGES - 2>", "await_copies<STAGES - 1>"),
    "no block barrier": (*PRODUCT, "else __syncthreads();", ""),
    "a read past a buffer": (*PRODUCT, "min(GATED ? pair : 2 * pair + 1, last)", "2 * pair + 3"),
    "a misaligned vector": (*PRODUCT, "stride + half * 16)", "stride + half * 16 + 8)"),
    "swapped fragments": (*PRODUCT, "a[0], a[8], a[1], a[9]", "a[0], a[1], a[8], a[9]"),
    "unwritten values summed": (*ATTENTION, "KIND == KEYS || (int)row_of(step) + i < tokens", "true"),
    "a barrier that some skip": (
        *SAMPLING,
        "  __syncthreads();\n  parts +=",
        "  if (warp_id()) __syncthreads();\n  parts +=",
    ),
}


@dataclass(frozen=True)
class Faulty(Module):
    right: str = ""
    wrong: str = ""

    def source(self, omit=()):
        return super().source(omit).replace(self.right, self.wrong)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    file, case, right, wrong = FAULTS[fault]
    planted = []

    class Planting(EmulatedGpu):
        def kernel(self, module, *args, **options):
            if module.file == file:
                planted.append(right in module.source())
                module = Faulty(module.file, module.macros, right, wrong)
            return super().kernel(module, *args, **options)

    case(partial(CudaBackend, device=EmulatedGpu()))
    with pytest.raises((KernelFault, AssertionError)):
        case(partial(CudaBackend, device=Planting()))
    assert planted and all(planted)


def test_arguments_must_match_the_kernel():
    device = EmulatedGpu()
    memory = device.allocate(64)
    with pytest.raises(KernelFault, match="gather takes"):
        device.kernel(Module("rows.cu"), "gather", (1,), 256, memory, memory, memory, 4.0)()
