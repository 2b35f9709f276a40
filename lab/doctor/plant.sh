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

UNDO=()
undo_by() { UNDO=("$*" "${UNDO[@]}"); }

set_sysctl() { # NAME VALUE
  undo_by "sysctl -q $1='$(sysctl -n "$1")'"
  sysctl -q "$1=$2"
}

shape_link() { # QDISC...
  tc qdisc add dev lo root "$@"
  undo_by tc qdisc del dev lo root
}

other_job() { # FIO_OPTION...
  fio --name=other --thread --time_based --runtime=1h "$@" &>/dev/null &
  undo_by "kill -KILL $!; wait $! 2>/dev/null"
  sleep 4
}

keep_doing() { # COMMANDS
  touch /run/lab/going
  while [[ -e /run/lab/going ]]; do eval "$1"; done &
  undo_by "rm /run/lab/going; wait $!"
}

confine_server() { # MICROSECONDS of CPU in each tenth of a second
  local group=/sys/fs/cgroup/confined thread
  mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
  echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
  mkdir -p $group
  echo "$1 100000" >$group/cpu.max
  for thread in $(pgrep -x nfsd); do
    echo "$thread" >$group/cgroup.procs
    undo_by "echo $thread >/sys/fs/cgroup/cgroup.procs"
  done
}

# This and the next two take a fault and its strength, and set the variables of plant.
choose_disk() {
  case $1 in
    slow-disk) disk=("mbps=${2%-no-agent}") ;;
    slow-sync) disk=(irqmode=2 "completion_nsec=${2}000000") ;;
    few-server-threads) disk=(irqmode=2 completion_nsec=10000000) ;;
    spinning-disk) disk=(irqmode=2 "completion_nsec=${2}000000" hw_queue_depth=1) ;;
    disk-hog) disk=(irqmode=2 completion_nsec=2000000 hw_queue_depth=1) ;;
    freezes) disk=(irqmode=0) ;;
  esac
}

before_mounting() {
  case $1 in
    healthy) transport=$2 ;;
    defaults) options='' read_ahead=128 transport=$2 ;;
    small-io-size) options+=,rsize=$2,wsize=$2 ;;
    no-attribute-cache | sync-mount) options+=,$2 ;;
    read-only) options+=,ro && head -c 16M /dev/urandom >$EXPORT/data ;;
    packet-loss) shape_link netem loss "$2" limit 10000 ;;
    high-latency) shape_link netem delay "$(($2 / 2))ms" limit 10000 ;;
    slow-link) shape_link netem rate "$2" limit 10000 ;;
    few-server-threads) threads=$2 ;;
    few-slots) slots=$2 ;;
    small-read-ahead) read_ahead=$2 ;;
    tcp-buffers) for way in rmem wmem; do set_sysctl net.ipv4.tcp_$way "4096 $2 $2"; done ;;
    small-packets)
      ip link set dev lo mtu "$2" gso_max_segs 1
      undo_by ip link set dev lo mtu 65536 gso_max_segs 65535
      ;;
    slow-disk | slow-sync | spinning-disk | busy-host | disk-hog | neighbour | cpu-quota | flaps | \
      freezes | debug-logging | dirty-limit) ;;
    *) fail "there is no fault named $1" ;;
  esac
}

after_mounting() {
  case $1 in
    busy-host) other_job --ioengine=cpuio --cpuload="$2" --numjobs=2 ;;
    disk-hog) other_job --filename=/dev/nullb0 --readonly --rw=randread --direct=1 --numjobs="$2" ;;
    neighbour)
      head -c 128M /dev/zero >$EXPORT/data
      mkdir -p /run/lab/neighbour
      MOUNT=/run/lab/neighbour mount_export 4.1 tcp nconnect=4
      undo_by wait_until 30 umount /run/lab/neighbour
      other_job --filename=/run/lab/neighbour/data --rw=randread --bs=1M --direct=1 --ioengine=libaio --iodepth="$2"
      ;;
    cpu-quota) confine_server "$2" ;;
    flaps) keep_doing "tc qdisc add dev lo root netem loss 100%; sleep $2; tc qdisc del dev lo root; sleep 1" ;;
    freezes) keep_doing "fsfreeze --freeze $EXPORT; sleep $2; fsfreeze --unfreeze $EXPORT; sleep 0.7" ;;
    debug-logging)
      set_sysctl kernel.printk 1
      for part in rpc nfs nfsd; do
        echo "$2" >/proc/sys/sunrpc/${part}_debug
        undo_by "echo 0 >/proc/sys/sunrpc/${part}_debug"
      done
      ;;
    dirty-limit)
      undo_by "sysctl -q vm.dirty_ratio=20 vm.dirty_background_ratio=10"
      sysctl -q vm.dirty_background_bytes=$(($2 / 2)) vm.dirty_bytes="$2"
      ;;
  esac
}

# Leaves a server, its agent, and a mount at $MOUNT that is healthy but for the faults.
plant() { # FAULT:STRENGTH...
  local options=nconnect=2 read_ahead=16384 slots=64 threads=8 transport=tcp disk=() fault
  for fault; do choose_disk "${fault%:*}" "${fault#*:}"; done
  if ((${#disk[@]})); then make_disk "${disk[@]}"; else make_export tmpfs 2G; fi
  for fault; do before_mounting "${fault%:*}" "${fault#*:}"; done
  echo "$slots" >/sys/module/nfs/parameters/max_session_slots
  share_export
  echo "$threads" >/proc/fs/nfsd/threads
  [[ $* == *-no-agent* ]] || start_agent
  mount_export 4.2 "$transport" "$options"
  set_read_ahead "$read_ahead"
  for fault; do after_mounting "${fault%:*}" "${fault#*:}"; done
}

uproot() {
  local step
  for step in "${UNDO[@]}"; do eval "$step" || true; done
  UNDO=()
  umount $MOUNT
  if agent_is_ready; then stop_agent; fi
  rm -f $EXPORT/data
  expect "what was left in the export" "$(find $EXPORT -type f)" ""
  wait_until 30 unshare_export
  wait_until 30 umount $EXPORT
  if [[ -e /dev/nullb0 ]]; then wait_until 10 rmmod null_blk; fi
}
