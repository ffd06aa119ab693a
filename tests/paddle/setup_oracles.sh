#!/usr/bin/env bash
# Makes the environments that hold real Paddle, and prints the variables that point the tests at them:
#
#   eval "$(tests/paddle/setup_oracles.sh)"                # Paddle 3.3.1 and 2.6.2
#   eval "$(tests/paddle/setup_oracles.sh --zoo --peer)"   # also paddleseg and paddledet; also Paddle2ONNX
#
# They go in $GRAPHFERRY_ORACLES (default .venv/oracles). Paddle 2.6.2 needs $PYTHON to be 3.11 or 3.12.
set -euo pipefail
root=${GRAPHFERRY_ORACLES:-$(cd "$(dirname "$0")/../.." && pwd)/.venv/oracles}

install() {
    local name=$1
    shift
    [ -d "$root/$name" ] || "${PYTHON:-python3}" -m venv "$root/$name"
    "$root/$name/bin/python" -m pip install -q --disable-pip-version-check "$@" >&2
}
announce() { printf 'export GRAPHFERRY_%s_PYTHON=%q\n' "$1" "$root/$2/bin/python"; }

install paddle3 paddlepaddle==3.3.1 numpy==1.26.4 'setuptools<70'
install paddle2 paddlepaddle==2.6.2 numpy==1.26.4 'setuptools<70'
announce PADDLE3 paddle3
announce PADDLE2 paddle2

for option in "$@"; do
    case $option in
    --zoo)
        for name in paddle3 paddle2; do
            # Their own requirements no longer install together; these are what they import.
            install $name --no-deps paddleseg==2.8.0 paddledet==2.6.0
            install $name --no-warn-conflicts numpy==1.26.4 'opencv-python-headless<4.11' 'pandas<2.3' filelock \
                matplotlib prettytable pycocotools pyyaml requests scikit-learn shapely six tqdm typeguard
        done
        ;;
    --peer)
        install paddle2onnx paddle2onnx==2.1.0 paddlepaddle==3.3.1 onnxruntime
        install paddle2 paddle2onnx==1.3.1 # The last release that reads the legacy format itself.
        announce PADDLE2ONNX paddle2onnx
        ;;
    *) echo "unknown option $option" >&2 && exit 2 ;;
    esac
done
