"""Builds the emulator into the user's cache directory, and creates its environment variables."""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from tests import emulator

SOURCE_DIRECTORY = Path(__file__).parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
PACKAGES = TORCH.parent
CUDA = PACKAGES / "nvidia" / "cu13"

# The real libraries serve these functions, which need neither a device nor a communicator.
UNSTUBBED = re.compile(r"cuFile|cudaGetError|ncclGetErrorString|ncclGetVersion")
CUDA_STUB = r"""__attribute__((weak)) int %(name)s() {
  fputs("[emulator] not implemented: %(name)s\n", stderr);
  return 801;  /* cudaErrorNotSupported */
}
"""
# The real NCCL would reject an emulated communicator on one rank, and its peers would hang.
NCCL_STUB = r"""__attribute__((weak)) int %(name)s() {
  fputs("[emulator] UNEMULATED %(name)s\n", stderr);
  abort();
}
"""


class Unavailable(Exception):
    """The emulator cannot be built on this machine. The message says why."""


def create_environment():
    """This process's environment, plus the variables that run a child on the emulator."""
    if emulator.is_active():
        return dict(os.environ)
    _check_tools()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache_directory = (
        cache / "syncnorm-emulator" / _hash_contents([TORCH / "version.py"], str(PACKAGES))
    )
    artifacts = [
        ("batch_norm.ptx", [SOURCE_DIRECTORY / "batch_norm.cu"], _compile_batch_norm),
        ("values.so", [SOURCE_DIRECTORY / "values.cpp"], _compile_values),
        (
            "libcuda.so.1",
            [Path(__file__), *sorted((SOURCE_DIRECTORY / "native").iterdir())],
            _compile_runtime,
        ),
    ]
    with ThreadPoolExecutor() as threads:
        batch_norm, values, runtime = threads.map(
            lambda artifact: _build_cached(cache_directory, *artifact), artifacts
        )
    translator = [
        SOURCE_DIRECTORY / "native" / "threads.h",
        *sorted((SOURCE_DIRECTORY / "ptx").glob("*.*")),
    ]
    kernels = cache_directory / f"kernels-{_hash_contents(translator, str(batch_norm))}"
    kernels.mkdir(exist_ok=True)
    # The translator needs neither the emulator nor any package, and starts faster without them.
    translate = [
        "env",
        "LD_PRELOAD=",
        f"PYTHONPATH={SOURCE_DIRECTORY.parents[1]}",
        sys.executable,
        "-S",
    ]
    translate += ["-m", "tests.emulator.ptx"]
    search_path = [SOURCE_DIRECTORY / "startup", os.environ.get("PYTHONPATH")]
    variables = {
        "LD_PRELOAD": runtime,
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in search_path if entry),
        "EMU_HOME": cache_directory,
        "EMU_VALUES": values,
        "EMU_BATCH_NORM_PTX": batch_norm,
        "EMU_KERNELS": kernels,
        "EMU_TRANSLATE": shlex.join(translate),
        "TRITON_LIBCUDA_PATH": runtime.parent,
        # Here a "binary" is PTX text, which must never reach the caches that a real GPU uses.
        "TRITON_HOME": cache_directory,
        "TRITON_CACHE_DIR": cache_directory / "triton",
        # Without paths and line numbers in the PTX, an edit elsewhere keeps a kernel's translation.
        "TRITON_DISABLE_LINE_INFO": 1,
        "TORCHINDUCTOR_CACHE_DIR": cache_directory / "inductor",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        # Inductor would give convolutions channels-last input, and without cuDNN expect contiguous
        # results. The CPU kernels that replace them keep the layout.
        "TORCHINDUCTOR_LAYOUT_OPTIMIZATION": 0,
        # The static launchers load real binaries from files.
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": 0,
        "TORCHINDUCTOR_USE_STATIC_TRITON_LAUNCHER": 0,
        # PyTorch would log a warning when `values.cpp` replaces its CUDA operators.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "OMP_NUM_THREADS": 1,
    }
    return {**os.environ, **{name: str(value) for name, value in variables.items()}}


def _check_tools():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Unavailable("it needs Linux on x86-64")
    if not (TORCH / "lib" / "libtorch_cuda.so").exists() or not CUDA.exists():
        raise Unavailable("it needs a PyTorch wheel that was built for CUDA 13")
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("it needs Triton")
    if not (CUDA / "bin" / "nvcc").exists():
        raise Unavailable("it needs nvcc: pip install 'cuda-toolkit[nvcc,cccl]'")
    for tool in ("gcc", "g++", "nm"):
        if shutil.which(tool) is None:
            raise Unavailable(f"it needs {tool}")


def _hash_contents(files, text=""):
    content = b"".join(file.read_bytes() for file in files) + text.encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _build_cached(cache_directory, name, sources, compile_to):
    """The path of one artifact, which is compiled only if its sources have changed."""
    directory = cache_directory / f"{name}-{_hash_contents(sources)}"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not (directory / name).exists():
            print(f"Building {name} for the CUDA emulator, once.", file=sys.stderr)
            compile_to(directory / "output.tmp")
            (directory / "output.tmp").rename(directory / name)
    return directory / name


def _run_command(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"{command[0]} failed:\n{result.stderr[-4000:]}")
    return result.stdout


def _compile_batch_norm(target):
    # These are the definitions with which PyTorch compiles its own kernels.
    hidden = ["HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS"]
    defines = ["-DAT_PER_OPERATOR_HEADERS", *(f"-D__CUDA_NO_{name}__" for name in hidden)]
    flags = ["-std=c++20", "-w", "-ptx", "-arch=sm_90", "--expt-relaxed-constexpr", *defines]
    _run_command(
        CUDA / "bin" / "nvcc",
        *flags,
        f"-I{TORCH}/include",
        SOURCE_DIRECTORY / "batch_norm.cu",
        "-o",
        target,
    )


def _compile_values(target):
    flags = ["-std=c++20", "-fPIC", "-w", "-shared", f"-I{TORCH}/include", f"-I{CUDA}/include"]
    libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
    _run_command("g++", *flags, SOURCE_DIRECTORY / "values.cpp", *libraries, "-o", target)


def _compile_runtime(target):
    stubs = target.with_name("stubs.c")
    stubs.write_text(_generate_stubs())
    _run_command("gcc", "-fPIC", "-c", stubs, "-o", stubs.with_suffix(".o"))
    # Compiling the files as one reads the headers only once.
    unity_source = target.with_name("unity.cpp")
    sources = sorted((SOURCE_DIRECTORY / "native").glob("*.cpp"))
    unity_source.write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = ["-std=c++17", "-O1", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1"]
    _run_command(
        "g++",
        *flags,
        f"-I{CUDA}/include",
        unity_source,
        stubs.with_suffix(".o"),
        "-ldl",
        "-o",
        target,
    )
    link = target.with_name("libcuda.so")  # Triton links its launchers against this name.
    link.unlink(missing_ok=True)
    link.symlink_to("libcuda.so.1")


def _generate_stubs():
    """C source in which each imported CUDA or NCCL function that is not emulated fails by name."""
    libraries = ["caffe2_nvrtc", "torch_cuda", "c10_cuda", "torch_python"]
    text = _run_command(
        "nm", "-D", "--undefined-only", *(TORCH / f"lib/lib{x}.so" for x in libraries)
    )
    names = set(re.findall(r"\bcu(?:da)?[A-Z]\w+", text))
    nccl = set(re.findall(r"\bnccl[A-Z]\w+", text))
    text = (PACKAGES / "triton/backends/nvidia/driver.c").read_text()
    names |= set(re.findall(r"\bcu[A-Z]\w+", text))
    stubs = [CUDA_STUB % {"name": name} for name in sorted(names) if not UNSTUBBED.match(name)]
    stubs += [NCCL_STUB % {"name": name} for name in sorted(nccl) if not UNSTUBBED.match(name)]
    return "#include <stdio.h>\n#include <stdlib.h>\n" + "".join(stubs)
