#!/usr/bin/env bash
# Installs the committed tree as a wheel and from a git URL, each into a new environment outside the checkout, and uses it.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$scratch"' EXIT
export HF_HUB_DISABLE_TELEMETRY=1
cd "$scratch"
git clone --quiet "$repository" clone
cp -r clone/examples/made-up data
python3 -m pip wheel --quiet --no-deps --wheel-dir wheel ./clone
rm -rf clone

for source in "$scratch"/wheel/*.whl "git+file://localhost$repository"; do
    echo "== $source"
    rm -rf venv site ./*.db*
    python3 -m venv venv
    venv/bin/pip install --quiet "$source"
    venv/bin/python -c 'import importlib.util as util; assert not util.find_spec("torch")'
    tokendyno=venv/bin/tokendyno
    $tokendyno import data/results.csv >/dev/null
    $tokendyno ops data/before.csv | grep softmax
    $tokendyno check data/targets.toml >/dev/null
    $tokendyno export site
    exec 3< <(exec $tokendyno serve --port 0)
    server=$!
    read -r -u 3 url
    for path in "" static/app.js static/plotly.min.js api/board; do
        curl --silent --show-error --fail --noproxy '*' --output /dev/null "$url$path"
    done
    $tokendyno pull "$url" --store pulled.db >/dev/null
    kill "$server"
    server=
    { $tokendyno run EleutherAI/pythia-70m 2>&1 || true; } | grep "extra"

    venv/bin/pip install --quiet torch==2.13.0
    venv/bin/pip install --quiet "tokendyno[torch] @ ${source/#\//file:///}"
    $tokendyno run EleutherAI/pythia-70m --trials 1 --iterations 2 --new-tokens 4 --threads 1
done
echo "Both installs work."
