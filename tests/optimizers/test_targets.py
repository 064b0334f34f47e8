"""Kernels compile for the GPUs and CPUs that this machine is not."""

import re
import subprocess
from pathlib import Path

import keras
import pytest
from llvmlite import binding

import keras_optim
from keras_optim.kernels.cpu import assembly
from keras_optim.kernels.cpu.platform import Target
from tests.helpers import run_python

pytestmark = pytest.mark.backend("torch")

CASES = {
    "clipped": (lambda: keras_optim.AdamW(global_clipnorm=1.0), "float32"),
    "int8": (lambda: keras_optim.AdamW(state_dtype="int8"), "bfloat16"),
    "adafactor": (keras_optim.Adafactor, "float16"),
    "ftrl": (lambda: keras_optim.Ftrl(learning_rate_power=-0.3), "float32"),
}


def stages_of(case):
    make, dtype = CASES[case]
    optimizer = make()
    optimizer.build([keras.Variable("zeros", (64, 128), dtype)])
    jobs = optimizer.engine.stepper.plan.every_job
    return [stage for job in jobs for stage in job.lowered.stages if stage.is_elementwise]


@pytest.mark.parametrize(
    "target",
    [
        Target("aarch64-unknown-linux-gnu"),
        Target("arm64-apple-darwin"),
        Target("x86_64-apple-darwin", "haswell", "+avx2,+f16c"),
        Target("x86_64-pc-windows-msvc-elf", "haswell", "+avx2,+f16c"),
    ],
    ids=lambda target: target.triple,
)
def test_cpu_kernels_compile_and_call_only_what_the_system_has(target):
    texts = [target.thread_functions()]
    for stage in (stage for case in CASES for stage in stages_of(case)):
        texts.append(assembly.emit(stage.plan, dict.fromkeys(stage.plan.settings, 0), target))
    called = set()
    for text in texts:
        module = binding.parse_assembly(text)
        module.triple = target.triple
        module.verify()
        listing = target.machine().emit_assembly(module)
        defined = re.findall(r"^_?([\w.]+):", listing, re.MULTILINE)
        used = re.findall(
            r"(?:movabsq\s+\$|:abs_g0_nc:|adrp\s+\w+, |\sbl\s+)_?([a-zA-Z]\w+)", listing
        )
        called |= set(used) - set(defined)
    threads = {"CreateThread", "WaitForSingleObject", "CloseHandle"}
    threads = threads if "windows" in target.triple else {"pthread_create", "pthread_join"}
    assert target.why_unsupported() is None
    assert called == {*threads, "keras_optim_gather", "expm1", "log1p", "powf"}


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget

    from keras_optim.kernels.gpu import kernel, source

    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    for case, stage in [(name, stage) for name in CASES for stage in stages_of(name)]:
        plan = stage.prepared_plan
        function = kernel.load(source.emit(plan))[f"pass_{len(plan.passes) - 1}"]
        code = triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "i64"))
        options = source.options(plan)
        compiled = triton.compile(code, GPUTarget("cuda", 90, 32), options)
        Path("kernel.cubin").write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([tool, "-res-usage", "kernel.cubin"], text=True)
        assert "STACK:0 " in usage, f"{case} spills registers"
        tensors = [each for each in plan.operands if each.access.name == "ELEMENT"]
        assert compiled.asm["ptx"].count("ld.global.v4.b32") >= len(tensors), case
        if case == "int8":
            assert triton.compile(code, GPUTarget("hip", "gfx942", 64), options).asm["hsaco"]


def test_gpu_kernels_have_16_byte_loads_and_no_spills_on_an_h100_and_compile_for_rocm():
    pytest.importorskip("triton")
    code = "from tests.optimizers.test_targets import *; compile_for_gpus(); print('done')"
    assert run_python(code, TRITON_INTERPRET="0").strip() == "done"
