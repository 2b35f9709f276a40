# shellcheck shell=bash
# Plants a fault under the kernel's NFS server and client. It brings in guest/lib.sh.
source lab/guest/lib.sh

start_agent() {
  "$WIREFS" agent --allow $ADDRESS --scratch $EXPORT &>>$SERVER_LOG &
  AGENT_PID=$!
  wait_until 30 agent_is_ready
}
agent_is_ready() { [[ $(ss --no-header --listening --tcp --numeric 'sport = 20491') ]]; }

stop_agent() {
  kill "$AGENT_PID"
  wait "$AGENT_PID" || fail "the agent exited with status $? on SIGTERM"
}

# The server starts once, and each later file system takes the place of the last.
share_export() {
  if [[ ${KERNEL_DAEMONS[*]-} ]]; then
    mount --bind $EXPORT /run/lab/root$EXPORT
    exportfs -f
  else
    start_kernel_server
    echo Y >/proc/fs/nfsd/v4_end_grace || true
  fi
}
unshare_export() { exportfs -f && umount /run/lab/root$EXPORT; }

set_read_ahead() { echo "$1" >"/sys/class/bdi/$(mountpoint --fs-devno $MOUNT)/read_ahead_kb"; }

# Leaves a server, its agent, and a mount at $MOUNT that is healthy but for the fault.
plant() { # FAULT STRENGTH
  local options=nconnect=2 read_ahead=16384 slots=64 threads=8 transport=tcp
  case $1 in
    slow-disk) make_disk "mbps=${2%-no-agent}" ;;
    slow-sync) make_disk irqmode=2 "completion_nsec=${2}000000" ;;
    few-server-threads) make_disk irqmode=2 completion_nsec=10000000 ;;
    *) make_export tmpfs 2G ;;
  esac
  case $1 in
    healthy) transport=$2 ;;
    defaults) options='' read_ahead=128 transport=$2 ;;
    small-io-size) options+=,rsize=$2,wsize=$2 ;;
    slow-disk | slow-sync | busy-host) ;;
    no-attribute-cache) options+=,$2 ;;
    packet-loss) tc qdisc add dev lo root netem loss "$2" limit 10000 ;;
    high-latency) tc qdisc add dev lo root netem delay "$(($2 / 2))ms" limit 10000 ;;
    read-only) options+=,ro && head -c 16M /dev/urandom >$EXPORT/data ;;
    slow-link) tc qdisc add dev lo root netem rate "$2" limit 10000 ;;
    few-server-threads) threads=$2 ;;
    few-slots) slots=$2 ;;
    small-read-ahead) read_ahead=$2 ;;
    sync-mount) options+=,$2 ;;
    *) fail "there is no fault named $1" ;;
  esac
  echo "$slots" >/sys/module/nfs/parameters/max_session_slots
  share_export
  echo "$threads" >/proc/fs/nfsd/threads
  [[ $2 == *-no-agent ]] || start_agent
  mount_export 4.2 "$transport" "$options"
  set_read_ahead "$read_ahead"
  if [[ $1 == busy-host ]]; then
    fio --name=other --ioengine=cpuio --cpuload="$2" --numjobs=2 --thread --time_based --runtime=1h &>/dev/null &
    OTHER_JOB=$!
    sleep 3
  fi
}

uproot() {
  if [[ ${OTHER_JOB-} ]]; then kill -KILL "$OTHER_JOB" && OTHER_JOB=''; fi
  umount $MOUNT
  if agent_is_ready; then stop_agent; fi
  rm -f $EXPORT/data
  expect "what was left in the export" "$(find $EXPORT -type f)" ""
  wait_until 30 unshare_export
  wait_until 30 umount $EXPORT
  tc qdisc del dev lo root 2>/dev/null || true
  if [[ -e /dev/nullb0 ]]; then wait_until 10 rmmod null_blk; fi
}
