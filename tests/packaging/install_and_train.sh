#!/usr/bin/env bash
# Install syncnorm as a user would, outside the checkout, and train on two ranks.
set -euo pipefail
python=$1
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

install_and_train() {
    "$python" -m venv "$scratch/env"
    "$scratch/env/bin/pip" install --quiet --no-compile "$1"
    cp "$checkout/tests/packaging/train_installed.py" "$scratch"
    (cd "$scratch" && OMP_NUM_THREADS=1 timeout 600 env/bin/torchrun \
        --nproc-per-node 2 --standalone --local-addr 127.0.0.1 train_installed.py)
    rm -rf "$scratch/env"
    echo "passed: $1"
}

# The wheel is built from the source distribution, so a file missing from either shows.
"$python" -m venv "$scratch/builder"
"$scratch/builder/bin/pip" install --quiet build
"$scratch/builder/bin/python" -m build --outdir "$scratch/dist" "$checkout" >/dev/null

install_and_train "$scratch"/dist/syncnorm-*-py3-none-any.whl
install_and_train "git+file://$checkout"
