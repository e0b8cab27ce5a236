set-aside:
  run: |
    ( set -e
    {% include "data-dirs" %}
    for dir; do cd "$dir"; set -- ! -name 'quorate-*' ! -name lost+found
      @{exclusions?}
      mkdir quorate-aside-{{ job.stamp }}
      find . -mindepth 1 -maxdepth 1 "$@" -exec mv -t quorate-aside-{{ job.stamp }} {} +; done )
set-aside-check:
  run: |
    ( set -e
    {% include "data-dirs" %}
    for dir; do cd "$dir"; set -- ! -name 'quorate-*' ! -name lost+found
      @{exclusions?}
      remaining=$(find . -mindepth 1 -maxdepth 1 "$@")
      [ -z "$remaining" ] || { echo present; exit; }
      moved=$(ls -A quorate-aside-{{ job.stamp }}); [ -n "$moved" ] || { echo empty; exit; }; done
    echo aside )
