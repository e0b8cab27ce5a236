note-pid:
  run: |
    pid=$(ss -Hltnp sport = :{{ @{port=node.facts.client_port} }} | grep -oP -m1 'pid=\K\d+') ||
      { echo 'found no process that listens on the client port' >&2; exit 1; }
@include commands/find-supervisor
  unit_pattern: @{unit_pattern}
note-process:
  run: |
    {% include "note-pid" %}
    {% include "find-supervisor" %}
    mkdir -p -m 700 ~/quorate-{{ node.name }}; cd ~/quorate-{{ node.name }}
    echo $pid > pid; printf %s "$unit" > unit; printf %s "$supervisor" > supervisor
    stat -c %U /proc/$pid > user; readlink -v /proc/$pid/cwd > dir; @{save=cat /proc/$pid/cmdline > command}
    @{script}
