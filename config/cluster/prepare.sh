#!/usr/bin/env bash
# Make what the `ray up` files copy to the nodes: this checkout's wheel and, the first time, the keys.
set -euo pipefail
cd "$(dirname "$0")/../.."

rm -rf build/lib dist/cluster  # setuptools would pack modules left from an earlier build
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir dist/cluster .

settings=~/.shardline/cluster.env
if [[ ! -e $settings ]]; then
    umask 077
    mkdir -p ~/.shardline
    "${PYTHON:-python3}" >"$settings" <<'PYTHON'
from secrets import token_urlsafe

print("# Every node gets these variables. Add others, such as HF_TOKEN, the same way.")
print(f"export SHARDLINE_API_KEY={token_urlsafe(32)}")
print(f"export SHARDLINE_ADMIN_KEY={token_urlsafe(32)}")
PYTHON
fi
echo "Built $(ls dist/cluster/*.whl). The keys are in $settings."
