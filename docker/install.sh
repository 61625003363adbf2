#!/bin/sh
# `docker/install.sh api|worker FOLDER`, from the repository's root, makes the environment that an image holds.
# The API's has no torch. A worker's torch comes from TORCH_INDEX_URL if that is set.
set -eu
role=$1
python3 -m venv "$2"
python=$2/bin/python
install() { "$python" -m pip install --quiet --no-cache-dir --disable-pip-version-check "$@"; }

"$python" - "$role" >"$2/requirements.txt" <<'PYTHON'
import sys, tomllib

with open("pyproject.toml", "rb") as file:
    for line in tomllib.load(file)["project"]["dependencies"]:
        if sys.argv[1] != "api" or not line.startswith(("torch", "transformers")):
            print(line)
PYTHON
if [ "$role" != api ] && [ -n "${TORCH_INDEX_URL:-}" ]; then
  install --no-deps --index-url "$TORCH_INDEX_URL" "$(grep '^torch==' requirements.lock)"
fi
install --constraint requirements.lock --requirement "$2/requirements.txt"
install --no-deps .
