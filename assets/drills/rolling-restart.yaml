title: Alarms in the night
system: elasticsearch
version: elasticsearch 9.3.3
briefing: >
  You are paged: "leader changed" and "node unreachable" on {{ cluster }}, twice in five minutes. The last
  page like that was a split brain. The change calendar is down.
nodes: [{ id: a }, { id: b }, { id: c }]
fault:
  - restart c
  - wait 50s
  - stop a
  - wait 10s
injects:
  - at: 20s
    says: "A colleague: {{ b }} has been odd all week. Restart it too, while we are at it?"
  - at: 40s
    do: [start a]
  - at: 70s
    says: "Platform team: sorry, that is our patching. One node at a time; {{ b }} is next."
  - at: 80s
    do: [restart b]
hints:
  - How many leaders are there, and does the one that you see have a quorum?
  - A node that refuses connections while the others agree is a node that is down. Watch it.
questions:
  - How would we have known of the patching sooner?
  - Which of these alerts should wake someone?
answer: >
  It is a rolling restart. One leader had a quorum throughout, and no action is needed. With one
  voter down already, restarting a second takes the cluster out.
mistake:
  - restart b
  - wait 2m
