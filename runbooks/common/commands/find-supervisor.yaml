find-supervisor:
  run: |
    unit=; supervisor=; main=; cgroup=$(cat /proc/$pid/cgroup); shell_cgroup=$(cat /proc/self/cgroup)
    [ ! -d /run/systemd/system ] || unit=$(sed -nE '/user@/d; /^[0-9]+:(name=systemd)?:.*[.]service$/ {s|.*/||p;q}' /proc/$pid/cgroup)
    case $unit in '' | @{unit_pattern}) ;; *) main=$(systemctl show -p MainPID "$unit"); [ "$main" = MainPID=$pid ] || unit=; esac
    read -r _ _ _ parent _ < /proc/$pid/stat; [ $parent = 0 ] || read -r parent < /proc/$parent/comm
    [ "$cgroup" != "$shell_cgroup" ] || cgroup=
    [ -n "$unit" ] || case $parent:$cgroup in
      *kubepods*) supervisor=Kubernetes ;; 0:* | *:*docker* | *libpod* | containerd* | conmon:*) supervisor='a container runtime' ;;
      *supervis*:* | runsv:*) supervisor=$parent ;;
      *.scope* | */ssh*.service* | */cron*.service* | */atd.service* | *getty@*) ;;
      *.service*) [ "$main" = MainPID=0 ] || supervisor='a systemd user unit or wrapper process' ;; esac
