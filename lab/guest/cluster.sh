# shellcheck shell=bash
# What checks of a cluster share. Source it after lib.sh. Members are numbered from 1.

CLUSTER=/run/lab/cluster
MEMBER_PIDS=()

ask() { "$WIREFS" "${@:2}" --state "$STATE/$1"; } # MEMBER COMMAND...

# Prints a Python expression of "members", which are those in MEMBER's status, and of "own".
of_cluster() { # MEMBER EXPRESSION
  ask "$1" status --json 2>/dev/null | /usr/bin/python3 -IS -c "
import json, sys
members = json.loads(sys.stdin.read() or sys.exit(1))['cluster']['members']
own = next((member for member in members if member['is_self']), {})
print($2)"
}

sees_serving() { # MEMBER COUNT
  [[ $(of_cluster "$1" "sum(it['standing'] == 'serving' for it in members)") == "$2" ]]
}

member_answers() {
  kill -0 "${MEMBER_PIDS[$1]}" 2>/dev/null || fail "member $1 ended as it started"
  ask "$1" status &>/dev/null
}

start_member() { # MEMBER ARGUMENT_OF_SERVE...
  "${LAUNCHER[@]}" "$WIREFS" serve --cluster $CLUSTER --state "$STATE/$1" --no-rpcbind \
    -o rw,no_root_squash,insecure "${@:2}" &> >(sed -u "s/^/$1: /" >>"$SERVER_LOG") &
  MEMBER_PIDS[$1]=$!
  wait_until 60 member_answers "$1"
}

# All at $ADDRESS. The first has the usual ports.
start_member_on_ports() { # MEMBER FOLDER [ARGUMENT_OF_SERVE]...
  start_member "$1" "${@:2}" --listen "$ADDRESS" --allow "$ADDRESS" \
    --port $((2039 + 10 * $1)) --rdma-port $((20039 + 10 * $1)) \
    --data-port $((2040 + 10 * $1)) --data-rdma-port $((20040 + 10 * $1))
}

stop_member() { # MEMBER
  kill "${MEMBER_PIDS[$1]}"
  wait "${MEMBER_PIDS[$1]}" || fail "member $1 exited with status $? on SIGTERM"
}

kill_member() { # MEMBER
  kill -KILL "${MEMBER_PIDS[$1]}"
  wait "${MEMBER_PIDS[$1]}" 2>/dev/null || true
}

# The MiB that a member has moved, once its next beat has told of them.
moved() { # MEMBER read|written
  of_cluster "$1" "own['$2_bytes'] >> 20"
}
has_moved() { (($(moved "$1" "$2") >= $3)); } # MEMBER read|written MIB

STEADY=/run/lab/steady
# Starts guest/steady.py on a file, and returns once it writes.
start_steady() { # FILE
  : >$STEADY
  /usr/bin/python3 -IS "$LAB/guest/steady.py" "$1" >>$STEADY &
  STEADY_PID=$!
  await_rounds 1
}

has_rounds() {
  kill -0 "$STEADY_PID" 2>/dev/null || fail "the application got an error or wrong data"
  (($(wc -l <$STEADY) >= $1))
}
await_rounds() { wait_until 500 has_rounds $(($(wc -l <$STEADY) + $1)); } # MORE

# Prints the longest round since the last call, once two more have ended.
report_pause() { # WHAT
  await_rounds 2
  echo "$1: the longest round took $(sort -rn $STEADY | head -n 1) s, and the shortest $(sort -n $STEADY | head -n 1) s"
  : >$STEADY
}

stop_steady() {
  kill "$STEADY_PID"
  wait "$STEADY_PID" || fail "the application got an error or wrong data"
}
