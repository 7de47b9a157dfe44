#!/bin/sh
# Installs, starts and stops a real Kafka and a real Redis on loopback. Run it with no argument for its usage.
set -eu
case $0 in */*) here=${0%/*} ;; *) here=. ;; esac
root=$(CDPATH='' cd -- "$here/.." && pwd)
python=$root/.venv/bin/python
[ -x "$python" ] || python=${PYTHON:-python3}
(cd "$root" && "$python" -m scripts.environment scripts)
PYTHONPATH=$root exec "$root/.venv/bin/python" -P -m scripts.services "$@"
