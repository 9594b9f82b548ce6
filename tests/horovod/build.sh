#!/bin/sh
# Build Horovod for the CPU, with its gloo controller, into a new environment.
# Usage, from the repository root: build.sh PYTHON ENVIRONMENT TORCH_REQUIREMENT
set -eu
python=$1 torch=$3
version=0.28.1

"$python" -m venv "$2"
bin=$(cd "$2/bin" && pwd)
PATH=$bin:$PATH
# Horovod's setup.py needs an older setuptools, and its gloo an older CMake.
pip install --quiet "$torch" "setuptools<80" "cmake<4" wheel packaging cffi cloudpickle psutil \
    pyyaml pytest pytest-timeout --editable .

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
pip download --quiet --no-deps --no-build-isolation --no-binary horovod "horovod==$version"
tar -xzf "horovod-$version.tar.gz"
cd "horovod-$version"

replace() {
    grep -q -- "$2" "$1" || { echo "$1 does not contain $2" >&2; exit 1; }
    sed "s/$2/$3/" "$1" >"$1.new" && mv "$1.new" "$1"
}
# PyTorch's headers need C++20.
replace horovod/torch/CMakeLists.txt "CMAKE_CXX_STANDARD 14" "CMAKE_CXX_STANDARD 20"
# Tests need no optimised Horovod, and this compiles much sooner.
replace CMakeLists.txt '"-O2" "-O3"' '"-O2 -g" "-O0"'

# Horovod and PyTorch each bring a copy of gloo, hence the duplicate symbols.
HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 \
    HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
    MAKEFLAGS="-j${JOBS:-1}" LDFLAGS=-Wl,--allow-multiple-definition \
    pip install --no-deps --no-build-isolation --no-cache-dir .
cd "$bin"  # away from the sources, which would be imported instead
python -c "import horovod.torch as hvd; assert hvd.gloo_built()"
