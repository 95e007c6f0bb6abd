#!/usr/bin/env bash
# Builds the wheel, installs it in a new environment outside the checkout, and runs a short demo from there.
# The argument is a Python that has clawfleet's dependencies. They are borrowed from it, to save installing them again.
set -euo pipefail
python=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" .
"$python" -m venv --without-pip "$scratch/env"
"$python" -c 'import site; print(*site.getsitepackages(), sep="\n")' > "$(site_packages "$scratch/env/bin/python")/dependencies.pth"
cd "$scratch"
unset PYTHONPATH
env/bin/python -m pip install --quiet --no-deps --no-compile --ignore-installed clawfleet-*.whl
env/bin/python -c 'import clawfleet, sys; sys.exit(not clawfleet.__file__.startswith(sys.prefix))'
env/bin/clawfleet demo --episodes builtin:1 --output demo > /dev/null
test -s demo/report/index.html
echo "The demo ran from the wheel."
