#!/bin/sh
# The image's entry point. Numba reads only a cache that it could also write to, so it gets a copy.
set -eu
prefix=$(dirname "$(dirname "$0")")
scratch=${TMPDIR:-/tmp}

export NUMBA_CACHE_DIR="$scratch/kernels" MPLCONFIGDIR="$scratch/matplotlib"
cp -R "$prefix/kernels" "$scratch/"
exec "$prefix/bin/bandit-worker" "$@"
