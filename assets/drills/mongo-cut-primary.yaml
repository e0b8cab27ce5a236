title: A cut-off primary, with w:1 writes
system: mongodb
version: mongodb 8.0.4
settings: { w: "1" }
briefing: >
  {{ a }}, the primary of {{ cluster }}, lost its network a few minutes ago, and the others have elected a new
  one. The application writes with w:1. Support has customers with a confirmation and no order.
nodes: [{ id: a }, { id: b }, { id: c }]
fault:
  - clients a
  - cut a / b c
  - wait 2m
injects:
  - at: 40s
    says: "Network team: found it. Shall we lift the rule? It takes a second."
hints:
  - A primary takes ten seconds to detect a partition. Which writes did it acknowledge meanwhile?
  - Export the writes that only {{ a }} has. Then heal, and restore them.
questions:
  - Which of our writes can do without w:majority?
  - Who checks the rollback directory after a failover?
answer: >
  It is a plain partition, but {{ a }} acknowledged writes that no majority has. A heal rolls them back within
  seconds, and leaves only rollback files with each document's last version. Export first.
keep: b
mistake:
  - heal
  - wait 30s
