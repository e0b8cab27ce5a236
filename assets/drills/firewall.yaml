title: The same firewall change, on a modern cluster
system: elasticsearch
version: elasticsearch 8.19.3
briefing: >
  A firewall change went out ten minutes ago. A third of the requests to {{ cluster }} now time out, and
  someone in the channel has already typed "split brain".
nodes: [{ id: a }, { id: b }, { id: c }]
fault:
  - cut a / b c
  - wait 6m
injects:
  - at: 45s
    says: "A colleague: {{ a }} says it has no master. There is a tool that can force it, I think."
  - at: 3m
    says: "Your manager: is any data lost?"
hints:
  - How many sides can commit? A node with no leader accepts no writes.
  - Nothing needs choosing or wiping. Keep clients off {{ a }}, then repair the link.
questions:
  - Why did our load balancer keep sending requests to a node with no leader?
  - What differs from the same fault on 6.8 with a quorum of one?
answer: >
  This is a partition, not a split brain. {{ b }} and {{ c }} hold the quorum, and {{ a }} took no
  writes. Once the link is repaired it rejoins by itself. Forcing it would create the split.
mistake:
  - force a
  - wait 60s
