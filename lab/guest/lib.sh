# shellcheck shell=bash
# What checks share. Source it inside the guest; it turns on "set -euo pipefail".
set -euo pipefail

fail() {
  echo "FAILED: $*" >&2
  exit 1
}
[[ ${WIREFS_GUEST-} ]] || fail "this changes mounts and servers, so run it through lab/suite or lab/vm"

LAB=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
WIREFS=${WIREFS:-$LAB/../target/release/wirefs}
ADDRESS=198.51.100.10
EXPORT=/run/lab/export
MOUNT=/run/lab/mount
STATE=/run/lab/state
SERVER_LOG=/run/lab/server.log
# Words put before the server's command, such as "setpriv --reuid 1000".
LAUNCHER=()
mkdir -p $EXPORT $MOUNT $STATE
: >>$SERVER_LOG
trap '(($? == 0)) || tail -n 20 $SERVER_LOG' EXIT

expect() { # WHAT FOUND WANTED
  [[ $2 == "$3" ]] || fail "$1 is '$2', not '$3'"
}

wait_until() { # SECONDS COMMAND...
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || fail "'${*:2}' did not hold within $1 s"
    sleep 0.1
  done
}

# Puts an empty file system at $EXPORT.
make_export() { # tmpfs|ext4|xfs [SIZE]
  local size=${2:-512M} image=/run/lab/disk
  if mountpoint -q $EXPORT; then umount $EXPORT; fi
  if [[ $1 == tmpfs ]]; then
    mount -t tmpfs -o "size=$size,mode=755" export $EXPORT
  else
    modprobe --all loop "$1"
    rm -f $image
    truncate --size "$size" $image
    "mkfs.$1" -q $image
    mount -o loop $image $EXPORT
  fi
}

# Puts ext4 on a disk in memory, with the null_blk settings given, at $EXPORT.
make_disk() { # SETTING...
  # A throttled request must fit the budget of one tick, or it never ends.
  modprobe null_blk nr_devices=1 gb=1 memory_backed=1 max_sectors=128 "$@"
  modprobe ext4
  mkfs.ext4 -q -O ^has_journal -E nodiscard,lazy_itable_init=1 -b 4096 -N 1024 /dev/nullb0
  mount -o noinit_itable /dev/nullb0 $EXPORT
}

nfs_port_is_open() { [[ $(ss --no-header --listening --tcp --numeric 'sport = 2049') ]]; }
server_is_ready() {
  kill -0 "$SERVER_PID" 2>/dev/null || fail "wirefs ended as it started"
  nfs_port_is_open
}

# Serves $EXPORT to both rails, or whatever the arguments say, and sets $SERVER_PID.
# shellcheck disable=SC2120
start_wirefs() { # [ARGUMENT OF "wirefs serve"]...
  (($#)) || set -- $EXPORT --allow 198.51.100.0/24 --allow 203.0.113.0/24 -o rw,no_root_squash,insecure
  "${LAUNCHER[@]}" "$WIREFS" serve --state $STATE "$@" &>>$SERVER_LOG &
  SERVER_PID=$!
  wait_until 30 server_is_ready
}

stop_wirefs() {
  kill "$SERVER_PID"
  wait "$SERVER_PID" || fail "wirefs exited with status $? on SIGTERM"
}

kill_wirefs() {
  kill -KILL "$SERVER_PID"
  wait "$SERVER_PID" 2>/dev/null || true
}

rpcbind_answers() { timeout 3 rpcinfo -p &>/dev/null; }

# Serves $EXPORT under its own path with the kernel's server, on the same ports as wirefs.
# $KERNEL_SECURITY may hold its sec=.
start_kernel_server() {
  modprobe nfsd
  mountpoint -q /proc/fs/nfsd || mount -t nfsd nfsd /proc/fs/nfsd
  mkdir -p /run/rpcbind
  rpcbind -f &
  KERNEL_DAEMONS=($!)
  wait_until 30 rpcbind_answers
  # The pseudo-root cannot cross the overlay, so a tmpfs that holds the same path stands for it.
  mkdir -p /run/lab/root$EXPORT
  mount --bind $EXPORT /run/lab/root$EXPORT
  local options=${KERNEL_SECURITY:+$KERNEL_SECURITY,}rw,insecure,no_root_squash,no_subtree_check,no_wdelay
  exportfs -o "$options",fsid=0 '*:/run/lab/root'
  exportfs -o "$options",fsid=1 "*:/run/lab/root$EXPORT"
  exportfs -o "$options",fsid=1 "*:$EXPORT"
  rpc.mountd --foreground --port 20048 &>>$SERVER_LOG &
  KERNEL_DAEMONS+=($!)
  echo $((1 << 20)) >/proc/fs/nfsd/max_block_size
  rpc.nfsd --rdma=20049 --grace-time 10 8
  wait_until 30 timeout 5 showmount --exports localhost >/dev/null
}

stop_kernel_server() {
  rpc.nfsd 0
  exportfs -au
  exportfs -f
  kill "${KERNEL_DAEMONS[@]}"
  wait "${KERNEL_DAEMONS[@]}" || true
  KERNEL_DAEMONS=()
  umount /run/lab/root$EXPORT
}

# Mounts $EXPORT, from whichever server runs, at $MOUNT.
mount_export() { # 3|4.1|4.2 rdma|tcp [MORE,OPTIONS]
  local options=vers=$1,proto=$2,port=2049 mount_port=2049
  if [[ $2 == rdma ]]; then options=vers=$1,proto=rdma,port=20049; fi
  if [[ ${KERNEL_DAEMONS[*]-} ]]; then mount_port=20048; fi
  if [[ $1 == 3 ]]; then options+=,nolock,mountproto=tcp,mountport=$mount_port; fi
  timeout 60 mount -t nfs -o "$options${3:+,$3}" "$ADDRESS:$EXPORT" $MOUNT
}

# Runs guest/workload.py, or the named cases of it, on $MOUNT.
# shellcheck disable=SC2120
run_workload() { # [CASE]...
  /usr/bin/python3 -I "$LAB/guest/workload.py" $MOUNT $EXPORT "$@"
}

# Whether another holds a lock on the file's first byte.
lock_is_taken() { # FILE
  local status=0
  /usr/bin/python3 -IS "$LAB/guest/locker.py" try "$1" 0 1 || status=$?
  ((status == 3))
}

# How many RDMA connections the server has.
rdma_connections() {
  rdma resource show qp | grep -c 'type RC state RTS .* comm wirefs-rdma' || true
}

# The most memory that the server has held, in MiB.
peak_memory() {
  awk '/^VmHWM/ { print int($2 / 1024) }' "/proc/$SERVER_PID/status"
}
