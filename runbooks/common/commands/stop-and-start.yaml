refuse-supervised:
  run: |
    [ ! -s supervisor ] || { echo "$(cat supervisor) runs this server: replace stop and start in the cluster file" >&2; exit 1; }
stop:
  run: |
    ( set -e
    {% include "note-process" %}
    {% include "refuse-supervised" %}
    if [ -n "$unit" ]; then systemctl stop "$unit"; else kill $pid; fi )
@include commands/stop-check
  pgrep_arguments: @{pgrep_arguments}
  unit: @{unit}
start:
  run: |
    ( set -e
    cd ~/quorate-{{ node.name }}; unit=$(cat unit); user=$(cat user); dir=$(cat dir)
    {% include "refuse-supervised" %}
    if [ -n "$unit" ]; then systemctl start --no-block "$unit"; else
      setsid -f xargs -0 -a command runuser -u "$user" -- env -C "$dir" >> output 2>&1 < /dev/null; fi )
