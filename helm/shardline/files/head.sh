# The head container's command: Ray's head, then `shardline serve`, restarted for as long as Ray lives.
# Its arguments go to `shardline serve`.
set -eu
ulimit -n "$(ulimit -Hn)"
echo '{}' >~/ray_bootstrap_config.yaml  # without this file, Ray's head probes cloud metadata addresses
ray start --head --port=6379 --node-ip-address="$POD_IP" --num-cpus=0 --num-gpus=0 \
    --include-dashboard=false --object-store-memory=200000000 ${AUTOSCALER_SIDECAR:+--no-monitor}

server=
trap 'kill -TERM $server 2>/dev/null && wait $server; exit 0' TERM INT
while ray health-check --address="$POD_IP:6379"; do
    # The file follows the chart's values, and is empty when they hold no rollout.
    file=()
    if [[ -s $ROLLOUTS ]]; then file=(-f "$ROLLOUTS"); fi
    shardline serve --ray-address="$POD_IP:6379" "${file[@]}" "$@" &
    server=$!
    wait $server || echo "shardline serve ended with status $?"
    sleep 2
done
exit 1
