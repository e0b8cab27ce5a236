peer-addresses:
  run: |
    {% set peers = @{peers=nodes | selectattr("side") | rejectattr("side", "eq", node.side)} | list -%}
    addresses=; ports=@{ports}
    @{more_ports?}
    for host in{% for peer in peers %} {{ @{peer_host} }}{% endfor %}; do case $host in *:*) ;; *[A-Za-z]*)
      records=$(getent ahosts "$host") || { echo "cannot resolve $host" >&2; exit 1; }
      host=$(echo "$records" | awk '/STREAM/ {print $1}') ;; esac
      addresses="$addresses ${host:?has no address}"; done
    : "${addresses:?no peer on another side is known}"
separate:
  run: |
    ( set -e
    {% include "peer-addresses" %}
    for address in $addresses; do case $address in *:*) tool='ip6tables -w' ;; *) tool='iptables -w' ;; esac
      $tool -S QUORATE > /dev/null 2>&1 || $tool -N QUORATE
      for match in -s -d; do $tool -A QUORATE -p tcp $match $address -m multiport --ports $ports -j DROP; done
      for chain in INPUT OUTPUT FORWARD; do $tool -C $chain -j QUORATE 2> /dev/null || $tool -I $chain -j QUORATE; done; done )
separate-check:
  run: |
    ( set -e
    {% include "peer-addresses" %}
    for address in $addresses; do case $address in *:*) tool='ip6tables -w' ;; *) tool='iptables -w' ;; esac
      rules=$($tool -S); case $rules in *'-N QUORATE'*) ;; *) echo open; exit ;; esac
      drop="$address -p tcp -m multiport --ports $ports -j DROP"
      for rule in 'INPUT -j QUORATE' 'OUTPUT -j QUORATE' 'FORWARD -j QUORATE' "QUORATE -s $drop" "QUORATE -d $drop"; do
        $tool -C $rule || { [ $? = 1 ]; echo open; exit; }; done; done
    probes=
    for address in $addresses; do for port in $(IFS=,; echo $ports); do
      ( error=$(LC_ALL=C timeout 2 bash -c ': < "/dev/tcp/$0/$1"' $address $port 2>&1) && status=0 || status=$?
        case $status:$error in 124:* | 1:*'Network is unreachable'* | 1:*'No route to host'*) ;;
          0:* | 1:*'Connection refused'*) echo "$address port $port is reachable"; exit 9 ;;
          *) echo "cannot probe $address port $port: status $status, $error" >&2; exit 1 ;; esac ) &
      probes="$probes $!"; done; done
    for probe in $probes; do wait $probe || { [ $? = 9 ]; exit; }; done
    : "${probes:?no peer port is known}"; echo apart )
separate-undo:
  run: |
    ( set -e
    tools=iptables; [ ! -e /proc/net/if_inet6 ] || tools='iptables ip6tables'
    for tool in $tools; do rules=$($tool -w -S); case $rules in *'-N QUORATE'*) ;; *) continue ;; esac
      for chain in INPUT OUTPUT FORWARD; do
        while $tool -w -C $chain -j QUORATE 2> /dev/null; do $tool -w -D $chain -j QUORATE; done; done
      $tool -w -F QUORATE; $tool -w -X QUORATE; done )
separate-undo-check:
  run: |
    ( set -e
    rules=$(iptables -w -S && if [ -e /proc/net/if_inet6 ]; then ip6tables -w -S; fi)
    printf '%s\n' "$rules" | awk '/QUORATE/ {count++} END {print count + 0}' )
