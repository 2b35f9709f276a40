# shellcheck shell=bash
# A certificate authority with tlshd, and a Kerberos realm. Source it in place of lib.sh.
source lab/guest/lib.sh

KEYS=/run/lab/keys
# Certificates and tickets are for a name.
echo "$ADDRESS server.lab.test" >>/etc/hosts
NUMERIC_ADDRESS=$ADDRESS ADDRESS=server.lab.test
hostname $ADDRESS
mkdir -p $KEYS

issue() { # NAME [AUTHORITY]
  local signing=()
  if (($# > 1)); then
    signing=(-CA "$KEYS/$2.pem" -CAkey "$KEYS/$2.key" -addext "subjectAltName=DNS:$ADDRESS,IP:$NUMERIC_ADDRESS"
      -addext 'basicConstraints=CA:FALSE')
  fi
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj "/CN=$1" \
    -keyout "$KEYS/$1.key" -out "$KEYS/$1.pem" "${signing[@]}" 2>/dev/null
}

# Both of the kernel's ends get a certificate of authority.pem.
start_tls() {
  local end
  issue authority
  for end in client server; do
    issue $end authority
    printf '%s\n' "[authenticate.$end]" "x509.truststore=$KEYS/authority.pem" \
      "x509.certificate=$KEYS/$end.pem" "x509.private_key=$KEYS/$end.key"
  done >/etc/tlshd.conf
  modprobe tls
  /usr/local/sbin/tlshd --stderr --config /etc/tlshd.conf &>>$SERVER_LOG &
}

# Gives tickets to root, and to "alice", who is user 1234.
start_kerberos() {
  local name
  printf '%s\n' '[libdefaults]' 'default_realm = LAB.TEST' 'dns_lookup_kdc = false' \
    '[realms]' 'LAB.TEST = {' 'kdc = 127.0.0.1' '}' >/etc/krb5.conf
  printf '%s\n' '[realms]' 'LAB.TEST = {' "database_name = $KEYS/principals" \
    "key_stash_file = $KEYS/stash" '}' >/etc/krb5kdc/kdc.conf
  echo 'alice:x:1234:1234::/:/bin/sh' >>/etc/passwd
  echo 'alice:x:1234:' >>/etc/group
  kdb5_util create -s -P throwaway >/dev/null
  for name in "nfs/$ADDRESS" root alice; do
    printf '%s\n' "addprinc -randkey $name" "ktadd $name"
  done | kadmin.local &>/dev/null
  krb5kdc
  for name in root alice; do
    kinit -k -c "/tmp/krb5cc_$(id -u $name)" $name
  done
  chown alice /tmp/krb5cc_1234
  modprobe --all rpcsec_gss_krb5 cts nfsd
  mount --mkdir -t rpc_pipefs pipefs /run/rpc_pipefs
  mount -t nfsd nfsd /proc/fs/nfsd
  # With -n, root uses its own ticket and not the machine's.
  rpc.gssd -n
  rpc.svcgssd
  rpc.idmapd
}

as_alice() { setpriv --reuid 1234 --regid 1234 --clear-groups "$@"; }

# Our client copies a file to the server that runs, and back.
there_and_back() { # URL_OPTIONS
  local url="nfs://$ADDRESS$EXPORT/copy?$1"
  head -c 1100001 /dev/urandom >/run/lab/sent
  "$WIREFS" cp -q /run/lab/sent "$url"
  cmp /run/lab/sent $EXPORT/copy
  "$WIREFS" cat "$url" | cmp - /run/lab/sent
  echo "our client passed with ${1%%&tls_*}"
}

# So does the kernel's, which is left mounted.
mount_and_copy() { # 3|4.2 rdma|tcp OPTIONS
  mount_export "$@"
  head -c 1100001 /dev/urandom >/run/lab/sent
  cp /run/lab/sent $MOUNT/copy
  cmp /run/lab/sent $EXPORT/copy
  dd if=$MOUNT/copy iflag=direct bs=1M status=none | cmp - /run/lab/sent
  echo "the kernel's client passed with $*"
}
