# packaging/build stages the files, and defines "stage" and "wirefs_version".
%global debug_package %{nil}
%global _build_id_links none
%global __os_install_post %{nil}

Name: wirefs
Version: %{wirefs_version}
Release: 1
Summary: NFS server and client for RDMA and TCP
License: MIT OR Apache-2.0
Recommends: libibverbs, librdmacm
Suggests: rpcbind

%description
wirefs serves NFS 3, 4.1 and 4.2 to the stock Linux client, and reads the
kernel server's /etc/exports and /etc/nfs.conf. It also copies files without
a mount, runs benchmarks, and says at which layer a file system loses speed.

%install
cp -a "%{stage}/." "%{buildroot}"

%post
if [ -d /run/systemd/system ]; then systemctl daemon-reload || true; fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then systemctl disable --now wirefs.service || true; fi

%postun
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
  if [ "$1" != 0 ]; then systemctl try-restart wirefs.service || true; fi
fi

%files
/usr/bin/wirefs
/usr/lib/systemd/system/wirefs.service
%config(noreplace) /etc/default/wirefs
/usr/share/man/man1/wirefs*
/usr/share/bash-completion/completions/wirefs
/usr/share/fish/vendor_completions.d/wirefs.fish
/usr/share/zsh/site-functions/_wirefs
%doc /usr/share/doc/wirefs
%license /usr/share/licenses/wirefs
