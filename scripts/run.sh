#!/bin/sh
# Usage: run.sh GROUP ARG...
# Runs `python ARG...` in an environment that has GROUP's packages, and makes one if need be.
# GROUP is base, or an extra of pyproject.toml: test, lint, docs or examples.
set -eu
cd "$(dirname "$0")/.."
group=$1
shift

has_gpu() {
    nvidia-smi -L 2>/dev/null | grep -q '^GPU'
}

is_new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
}

is_ready() {
    is_new_enough "$1" && "$1" scripts/has_packages.py "$group" "$backend" 2>/dev/null
}

candidates() {
    printf '%s\n' python3 python python3.12 python3.13 python3.14
    if command -v uv >/dev/null; then
        uv python find --no-project '>=3.12' 2>/dev/null || true
    fi
    printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3 \
        "${UV_PYTHON_INSTALL_DIR:-$HOME/.local/share/uv/python}"/cpython-3.*/bin/python3
}

first_new_enough() {
    while read -r candidate; do
        if is_new_enough "$candidate"; then
            echo "$candidate"
            return
        fi
    done
}

make_venv() {
    base=${PYTHON:-$(candidates | first_new_enough)}
    if [ -z "$base" ]; then
        echo "cubek_jax needs Python 3.12 or later, and none was found. Install one with" >&2
        echo "'uv python install 3.12' or 'pyenv install 3.12', or from python.org." >&2
        echo "If you have one, name it: make PYTHON=/path/to/python3.12 ..." >&2
        exit 1
    fi
    if ! "$base" -m venv "$venv" >&2; then
        echo "$base cannot make a virtual environment. On Debian or Ubuntu, install python3-venv." >&2
        exit 1
    fi
}

install() {
    extras=$backend
    [ "$group" = base ] || extras=$extras,$group
    version=${JAX_VERSION:-0.12.1}
    echo "Installing JAX $version and the extras [$extras] into $venv" >&2
    "$python" -m pip install --quiet --editable ".[$extras]" "jax==$version" >&2
}

if has_gpu; then
    backend=cuda
else
    backend=compile
    export JAX_PLATFORMS="${JAX_PLATFORMS:-cpu}" # Or the CUDA plugin looks for a GPU, and fails.
fi

if [ -n "${PYTHON:-}" ] && ! is_new_enough "$PYTHON"; then
    echo "PYTHON=$PYTHON is not Python 3.12 or later." >&2
    exit 1
fi

venv=${VENV:-.venv}
python=$venv/bin/python
if [ -n "${PYTHON:-}" ] && [ -z "${VENV:-}" ] && is_ready "$PYTHON"; then
    python=$PYTHON
elif is_ready "$python"; then
    :
elif [ -z "${PYTHON:-}${VENV:-}" ] && is_ready python3; then
    python=python3
else
    "$python" -m pip --version >/dev/null 2>&1 || make_venv
    install
fi

PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$@"
