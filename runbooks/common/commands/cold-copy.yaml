disk-check:
  run: |
    ( set -e
    {% include "data-dirs" %}
    usage=$(du -skcL "$@"); required=$(echo "$usage" | awk 'END {print $1}')
    available=$(for dir; do LC_ALL=C df -k --output=avail @{df_paths="$dir"/..} || exit; done)
    echo "$available" | awk -v required="$required" '$1 != "Avail" && $1 + 0 <= required {full = 1} END {print (full ? "FULL" : "room")}' )
cold-copy:
  run: |
    ( set -e
    {% include "data-dirs" %}
    for dir; do dir=$(readlink -ev "$dir"); cp -aLT "$dir" "$dir".quorate-copy-{{ job.stamp }}; done )
cold-copy-check:
  run: |
    ( set -e
    {% include "data-dirs" %}
    for dir; do dir=$(readlink -ev "$dir"); copy=$dir.quorate-copy-{{ job.stamp }}
      [ -e "$copy" ] || { echo absent; exit; }
      diff -rq "$dir" "$copy" || { [ $? = 1 ]; echo different; exit; }; done
    echo identical )
