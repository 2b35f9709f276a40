# shellcheck shell=bash
# A real systemd in the guest. Source it after lib.sh.

install_package() { # DEB
  # The host's own list of packages would take the guest minutes to read.
  mkdir /run/lab/dpkg
  dpkg --admindir /run/lab/dpkg --force-depends --install "$1" &>>"$SERVER_LOG"
  systemd-analyze verify --man=no /lib/systemd/system/wirefs.service
}

# Runs systemd as the first process of a namespace, with no unit of the host but those named.
# shellcheck disable=SC2120
start_systemd() { # [UNIT]...
  printf '%s: files\n' hosts passwd group >/etc/nsswitch.conf
  mkdir -p /run/lab/units/wirefs.service.d
  for unit in wirefs.service "$@"; do cp "/lib/systemd/system/$unit" /run/lab/units; done
  for target in sysinit basic shutdown; do echo '[Unit]' >/run/lab/units/$target.target; done
  printf '[Service]\nStandardOutput=append:%s\n' "$SERVER_LOG" >/run/lab/units/wirefs.service.d/log.conf
  mount -t cgroup2 cgroup /sys/fs/cgroup
  container=lab SYSTEMD_UNIT_PATH=/run/lab/units \
    unshare --pid --fork --mount-proc /lib/systemd/systemd --unit=basic.target --show-status=no &
  SYSTEMD_NAMESPACE=$!
  wait_until 60 test -S /run/systemd/private
}

systemctl() { nsenter --target "$(pgrep --parent "$SYSTEMD_NAMESPACE")" --pid --mount systemctl "$@"; }
