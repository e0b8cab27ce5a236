stop-check:
  run: |
    ( set -e
    @{prepare?}
    read -r _ < /proc/1/stat
    if [ -e ~/quorate-{{ node.name }} ] && [ ! -s ~/quorate-{{ node.name }}/supervisor ]; then
      cd ~/quorate-{{ node.name }}; pids=$(cat pid); unit=$(cat unit); : "${pids:?the pid file is empty}"
    else pids=$(pgrep @{pgrep_arguments}) || [ $? = 1 ]; unit=; [ ! -d /run/systemd/system ] || unit=@{unit}; fi
    for pid in $pids; do [ -e /proc/$pid ] || continue
      read -r _ _ state _ < /proc/$pid/stat; [ "$state" = Z ] || { echo running; exit; }; done
    if [ -n "$unit" ]; then state=$(systemctl show -p ActiveState "$unit")
      case $state in *=inactive | *=failed) ;; *) echo running; exit ;; esac; fi
    echo stopped )
