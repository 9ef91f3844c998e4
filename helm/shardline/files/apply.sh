# The upgrade hook's command. Its arguments go to `shardline`. It waits, as the head may be restarting.
set -eu
until shardline status "$@" >/dev/null; do sleep 5; done
exec shardline apply -f "$ROLLOUTS" "$@"
