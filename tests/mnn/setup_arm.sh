#!/usr/bin/env bash
# Unpacks an ARM Python with MNN, to run under QEMU, and prints the variable that points the tests at it:
#
#   eval "$(tests/mnn/setup_arm.sh)"   # On Debian 12 for x86-64. Nothing is installed on the system.
#
# It goes in $GRAPHFERRY_ORACLES (default .venv/oracles).
set -euo pipefail
root=${GRAPHFERRY_ORACLES:-$(cd "$(dirname "$0")/../.." && pwd)/.venv/oracles}/arm
mkdir -p "$root/lists/partial"
cd "$root"

apt() {
    apt-get -qq -o APT::Architectures::=amd64 -o APT::Architectures::=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::Lists="$root/lists" -o Dir::Cache="$root" "$@" >&2
}
apt update
apt download qemu-user-static {python3.11-minimal,libpython3.11-{minimal,stdlib},libc6,libgcc-s1,libstdc++6}:arm64 \
    {libexpat1,libffi8,libssl3,zlib1g}:arm64
for package in *.deb; do dpkg -x "$package" .; done
python3 -m pip install -q --disable-pip-version-check --upgrade --no-deps --no-compile --only-binary :all: \
    --platform manylinux2014_aarch64 --python-version 3.11 --target site MNN==3.6.1 numpy==2.2.6 >&2

cat >python <<'END'
#!/bin/sh
here=$(dirname "$0")
PYTHONPATH=$here/site exec "$here/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$here" "$here/usr/bin/python3.11" "$@"
END
chmod +x python
printf 'export GRAPHFERRY_ARM_PYTHON=%q\n' "$root/python"
