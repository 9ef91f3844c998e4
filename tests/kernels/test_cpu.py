"""The CPU back end against the reference, for each instruction set that this machine can run."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import op_cases
import pytest
from llvmlite import binding, ir

from shardline.kernels.cpu.ageing import Climb
from shardline.kernels.cpu.attention import Merge, Pieces, Store
from shardline.kernels.cpu.backend import CpuBackend
from shardline.kernels.cpu.compiler import generate, host_isas
from shardline.kernels.cpu.isa import ISAS, supported
from shardline.kernels.cpu.panels import Panels
from shardline.kernels.cpu.products import Inputs, Lookup, Prepare, Product
from shardline.kernels.cpu.sampling import Choose
from shardline.kernels.formats import FORMATS

# Between them, these reach everything that differs from one instruction set to another.
PER_ISA = [f"product-{name}" for name in ("F16", "BF16", "Q4_0", "Q5_1", "Q8_0", "Q6_K")]
PER_ISA += ["embed-Q4_K", "attention-mixed-modes", "ageing-balanced", "sampling-settings"]


@pytest.mark.parametrize("case", op_cases.CASES)
def test_matches_the_reference(case):
    op_cases.CASES[case](partial(CpuBackend, threads=3))


def run_as(cpu, features, isa, cases, cache):
    """Run cases in a process whose compiler is told that the CPU has only these features."""
    script = (
        "import sys, functools, op_cases\n"
        "from shardline.kernels.cpu.backend import CpuBackend, host_isas\n"
        f"assert host_isas()[0].name == {isa!r}\n"
        "make = functools.partial(CpuBackend, threads=2, progress=print)\n"
        "for case in sys.argv[1:]: op_cases.CASES[case](make)"
    )
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    environment = os.environ | settings | {"PYTHONPATH": str(Path(op_cases.__file__).parent)}
    done = subprocess.run(
        [sys.executable, "-P", "-c", script, *cases], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("isa", "cases"), [("avx2", PER_ISA), ("portable", PER_ISA), ("avx-vnni", ["product-Q8_0"])]
)
def test_a_forced_target_matches_the_reference(isa, cases, tmp_path):
    if ISAS[isa] not in host_isas():
        pytest.skip(f"this CPU lacks {isa}")
    run_as("generic", ",".join(f"+{name}" for name in ISAS[isa].features), isa, cases, tmp_path)


def test_compiled_code_is_reused_only_on_the_same_cpu(tmp_path):
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), host_isas()[0].name
    assert "Compiling" in run_as(*host, ["lookahead"], tmp_path)
    assert "Compiling" not in run_as(*host, ["lookahead"], tmp_path)
    assert "Compiling" in run_as("generic", "", "portable", ["lookahead"], tmp_path)


def test_an_instruction_set_needs_all_of_its_features():
    assert supported("+avx2,+fma,+f16c,+avx512f,-avx512vnni")[0].name == "avx2"
    assert supported("+avx2,-fma,+f16c")[0].name == "portable"


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K"])
def test_a_product_keeps_its_tile_in_registers(name):
    """Reordering the generator's lines can make LLVM spill dozens, and cost a third of the speed."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    isa, module, layout = ISAS["avx512-vnni"], ir.Module(), FORMATS[name].layout
    generate(module, Product(Panels(layout, isa.lanes), Inputs.for_layout(layout, isa)), isa)
    machine = binding.Target.from_triple("x86_64-unknown-linux-gnu").create_target_machine("znver4", opt=3)
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    loop = max(machine.emit_assembly(parsed).split("\n.LBB"), key=lambda text: text.count("vpdpbusd"))
    assert loop.count("vpdpbusd") == 64
    assert len(re.findall(r"%rsp.*%zmm|%zmm.*%rsp", loop)) <= 8


def test_every_kernel_compiles_for_arm():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    isa, module = ISAS["arm-dot"], ir.Module()
    kernels = {Store(3, 64, True), Pieces(3, 64), Merge(3, 64), Climb(64), Choose(1000)}
    for layout in {each.layout for each in FORMATS.values()}:
        panels, inputs = Panels(layout, isa.lanes), Inputs.for_layout(layout, isa)
        kernels |= {Prepare(inputs), Product(panels, inputs), Lookup(panels)}
    for kernel in kernels:
        generate(module, kernel, isa)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(
        "neoverse-n1", opt=0
    )
    assert "sdot" in machine.emit_assembly(parsed)
