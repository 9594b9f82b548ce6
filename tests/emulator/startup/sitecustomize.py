"""Adapts PyTorch, Triton and Inductor to the emulator, each as soon as it has been imported.

Python imports this module when it starts, because `build.create_environment` adds its directory to
PYTHONPATH.
"""

import ctypes
import fcntl
import functools
import importlib.util
import os
import re
import sys

# The values of `ExecutionMode` in values.cpp.
REAL_HOST_CODE, CPU_ONLY, CPU_ONLY_AND_WAITS = range(3)

# These need no values from the CPU. They launch nothing, or their PTX comes from batch_norm.cu.
UNWRAPPED = re.compile(
    r"empty.*|resize_|set_|as_strided|view.*|_reshape_alias|unfold|record_stream|is_set_to"
    r"|_local_scalar_dense|_efficientzerotensor"
    r"|batch_norm_(stats|elemt|gather.*|backward_reduce|backward_elemt)"
)
# The host code of these calls cuBLAS, cuDNN or CUB, or reads what its own kernels have written.
WITHOUT_HOST_CODE = re.compile(
    r"convolution(_backward)?|mm|addmm|bmm|baddbmm|mv|addmv|dot|index|_index_put_impl_|sort|cumsum"
)
# The same holds for these, and on a GPU the host waits for their result or its size.
SYNCHRONIZING = re.compile(r"nonzero|masked_select|equal|_unique2|bincount")
# These reach CUDA code through a kernel that serves all devices.
GENERIC = ("aten::copy_", "aten::convolution", "aten::convolution_backward")


def adapt_torch(torch):
    torch.backends.cudnn.enabled = False
    # oneDNN makes the values depend on the CPU. With AVX-512, its GELU turns infinity into NaN.
    torch.backends.mkldnn.enabled = False
    values = ctypes.CDLL(os.environ["EMU_VALUES"])
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        namespace, _, short = name.partition("::")
        if namespace != "aten" or UNWRAPPED.fullmatch(short):
            continue
        if full_name in GENERIC or torch._C._dispatch_has_kernel_for_dispatch_key(
            full_name, "CUDA"
        ):
            values.wrap_operator(name.encode(), overload.encode(), get_execution_mode(short))


def get_execution_mode(name):
    if SYNCHRONIZING.fullmatch(name):
        return CPU_ONLY_AND_WAITS
    return CPU_ONLY if WITHOUT_HOST_CODE.fullmatch(name) else REAL_HOST_CODE


def adapt_triton_backend(module):
    """Makes a kernel's "binary" its PTX, which is what the emulated driver loads."""
    assemble = module.CUDABackend.make_cubin

    def make_cubin(self, ptx, *arguments):
        if os.environ.get("EMU_PTXAS"):
            assemble(self, ptx, *arguments)
        return ptx.encode() + b"\0"

    module.CUDABackend.make_cubin = make_cubin


def adapt_triton_compiler(module):
    """Lets one rank compile a kernel while the others wait and then find it in the cache."""
    compile_kernel = module.compile

    @functools.wraps(compile_kernel)
    def compile_with_lock(src, *arguments, **options):
        path = os.path.join(os.environ["EMU_KERNELS"], f"triton-{src.hash()}.lock")
        with open(path, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile_kernel(src, *arguments, **options)

    module.compile = compile_with_lock


def adapt_inductor_benchmarks(module):
    """Gives all candidates of autotuning the same time, so that the first is always chosen."""
    for kind in (module.Benchmarker, module.TritonBenchmarker, module.InductorBenchmarker):
        kind.benchmark = kind.benchmark_gpu = lambda *arguments, **options: 1.0


ADAPTERS = {
    "torch": adapt_torch,
    "triton.backends.nvidia.compiler": adapt_triton_backend,
    "triton.compiler.compiler": adapt_triton_compiler,
    "torch._inductor.runtime.benchmarking": adapt_inductor_benchmarks,
}


class AdaptingFinder:
    """An import hook that finds a module as usual, and adapts it after it has run."""

    def find_spec(self, name, path, target=None):
        # The entry is taken out for the nested search, which comes here again.
        if (adapt := ADAPTERS.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            ADAPTERS[name] = adapt
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module):
            execute(module)
            adapt(module)

        spec.loader.exec_module = execute_and_adapt
        return spec


sys.meta_path.insert(0, AdaptingFinder())
