#!/usr/bin/env bash
# What `ray up` runs on a node:
#   node.sh install [PACKAGE...]     make the virtual environment, with the wheel and any other packages
#   node.sh head [RAY OPTION...]     start Ray's head, and `shardline serve` under a loop that restarts it
#   node.sh worker [RAY OPTION...]   join the head
set -euo pipefail
home=~/.shardline
source "$home/cluster.env"
export PATH=$home/venv/bin:$PATH
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
export RAY_worker_niceness=0
unset OMP_NUM_THREADS  # `ray up` sets it to 1
ulimit -n "$(ulimit -Hn)"
object_store=--object-store-memory=200000000  # steps do not pass through it; its default is 30% of memory

install() {
    [[ -e $home/venv ]] || "${PYTHON:-python3}" -m venv "$home/venv"
    local wheel extra=
    wheel=$(ls -t "$home"/wheel/*.whl | sed -n 1p)
    if nvidia-smi -L &>/dev/null; then extra='[cuda]'; fi
    python -m pip install --quiet --force-reinstall --no-deps "$wheel"  # a new build may keep its version
    python -m pip install --quiet "$wheel$extra" "$@"
    # `ray down`, `ray exec` and `ray attach` look for `ray` in an interactive shell.
    local path='export PATH=~/.shardline/venv/bin:$PATH'
    grep -qsxF "$path" ~/.bashrc || echo "$path" >>~/.bashrc
}

head() {
    stop_serving
    ray stop
    local address
    address=$(python -c 'import json, sys; print(json.load(sys.stdin)["provider"].get("head_ip", ""))' \
        <~/ray_bootstrap_config.yaml)
    if [[ $address ]]; then  # on premises, where the second autoscaler never starts a worker
        export RAY_enable_autoscaler_v2=0
        set -- --node-ip-address="$address" "$@"
    fi
    ray start --head --port=6379 --include-dashboard=false "$object_store" \
        --autoscaling-config="$HOME/ray_bootstrap_config.yaml" "$@"
    setsid --fork bash "$home/node.sh" supervise </dev/null &>>"$home/serve.log"
    echo "Shardline starts serving once the workers have joined. Its log is $home/serve.log."
}

worker() {
    ray stop
    local address  # of the interface that reaches the head
    address=$(python -c 'import socket, sys; print(socket.create_connection(sys.argv[1:]).getsockname()[0])' \
        "$RAY_HEAD_IP" 6379)
    ray start --address="$RAY_HEAD_IP:6379" --node-ip-address="$address" "$object_store" "$@"
}

# The supervisor holds a lock on the file with its process id, so a stale id is never signalled.
stop_serving() {
    if ! flock --nonblock "$home/serve.pid" true; then
        kill -TERM -- "-$(<"$home/serve.pid")" || true
        flock "$home/serve.pid" true  # `shardline serve` inherits the lock, so this waits while it drains
    fi
}

supervise() {
    exec 9>>"$home/serve.pid"
    flock 9
    echo $$ >"$home/serve.pid"
    await_workers || true
    while ray health-check --address=127.0.0.1:6379 &>/dev/null; do  # so that `ray down` ends the loop
        shardline serve -f "$home/rollout.yaml" --ray-address=auto --state-dir="$home/state" --host=0.0.0.0 \
            ${SHARDLINE_SERVE_OPTIONS:-} || echo "shardline serve ended with status $?"
        sleep 2
    done
}

# The head launches the workers. Serving before they join would put every stage on the head.
await_workers() {
    timeout --foreground "${SHARDLINE_WORKER_WAIT:-900}" python - <<'PYTHON'
import pathlib, time
import ray, yaml

config = yaml.safe_load(pathlib.Path("~/ray_bootstrap_config.yaml").expanduser().read_text())
workers = sum(kind.get("min_workers", 0) for kind in config["available_node_types"].values())
print(f"Waiting for {workers} worker(s) to join", flush=True)
ray.init(address="auto", logging_level="ERROR", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) <= workers:
    time.sleep(0.5)
PYTHON
}

"$@"
