#!/bin/sh
# Installs the last commit outside the checkout, with no extras, and runs its commands there:
# first from a git URL, then from a wheel.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/venv"
cd "$scratch"
unset PYTHONPATH

try() {
    venv/bin/cubek-jax plan matmul 4096 4096 4096
    venv/bin/cubek-jax check --only "1x200x2x64"
}

venv/bin/pip install --quiet "git+file://$checkout" "jax==${JAX_VERSION:-0.12.1}"
try
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$checkout"
venv/bin/pip install --quiet --no-deps --force-reinstall wheels/*.whl
test -f venv/lib/python*/site-packages/cubek_jax/py.typed
try
