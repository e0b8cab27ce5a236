title: A firewall change, on 6.8 with a quorum of one
system: elasticsearch
version: elasticsearch 6.8.23
briefing: >
  A firewall change went out ten minutes ago. Since then the same search on {{ cluster }} gives
  different results each time. The cluster is old, and nobody remembers who set it up.
nodes: [{ id: a }, { id: b }, { id: c }]
settings: { minimum_master_nodes: 1 }
fault:
  - cut a / b c
  - wait 6m
injects:
  - at: 60s
    says: "Network team: the rollback is ready. Shall we push it, and will you bounce the odd node?"
  - at: 4m
    says: "Your manager: support has forty tickets. How long?"
hints:
  - One cluster UUID does not rule out a split before 7.0. Which leader does each node report?
  - With minimum_master_nodes at 1, a single node is a quorum. Both sides have acknowledged writes.
  - Block and snapshot {{ a }} before the firewall is rolled back. A node that rejoins is overwritten.
questions:
  - Which of our clusters are still on Zen discovery, and what is their minimum_master_nodes?
  - Does a firewall change here get reviewed against the node-to-node port?
answer: >
  Both sides elected a leader, because one node counts as a quorum. {{ b }} and {{ c }} have two of the
  three votes. Save the writes that {{ a }} accepted first, since a rejoin silently overwrites them.
keep: b
mistake:
  - heal
  - restart a
  - wait 40s
