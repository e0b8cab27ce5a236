title: The node that was forced, and has the newer writes
system: elasticsearch
version: opensearch 2.19.1
briefing: >
  It is 3 a.m. Customers of {{ cluster }} say that orders appear and vanish. An hour ago {{ a }} lost
  its network, and the engineer before you "got it working again" with a command from a forum, then
  went to bed. Most traffic goes to {{ a }}, and its dashboard looks fine.
nodes: [{ id: a }, { id: b }, { id: c }]
fault:
  - cut a / b c
  - wait 70s
  - force a
  - clients a
  - wait 4m
injects:
  - at: 90s
    says: "Your manager: {{ a }} has the newest orders. Just keep that one and get us back up."
  - at: 4m
    says: "Network team: we found the bad rule and can lift it now. Say the word."
hints:
  - Each side has a leader. Compare their identities, and count the intended voters on each.
  - More and newer documents do not make a side right. They make it worth saving before it is stopped.
  - Keep {{ b }} and {{ c }}. Snapshot {{ a }}, stop it, move its data aside and start it empty.
questions:
  - Who may run unsafe-bootstrap here, and what must they check first?
  - Who decides what happens to orders that exist on both sides with different content?
  - Would a dashboard of ours have shown two cluster UUIDs?
answer: >
  {{ a }} was forced out of a minority into a cluster of its own. {{ b }} and {{ c }} hold the original
  identity and two of the three votes, so they are kept; {{ a }} is saved and rejoins empty.
keep: b
mistake:
  - heal
  - detach a
  - wait 40s
