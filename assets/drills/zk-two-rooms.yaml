title: Two rooms, three servers each
system: zookeeper
version: zookeeper 3.8.4
briefing: >
  It is 3 a.m. Every application that uses the {{ cluster }} ZooKeeper has lost its session. The ensemble has
  six servers, three in each of two rooms, so that either room could fail. All six answer `ruok` with `imok`.
nodes:
  - { id: a, zone: north }
  - { id: b, zone: north }
  - { id: c, zone: north }
  - { id: d, zone: south }
  - { id: e, zone: south }
  - { id: f, zone: south }
fault:
  - cut a b c / d e f
  - wait 90s
injects:
  - at: 45s
    says: "A colleague: each room has three good servers. Take the other room off each list, and both work."
  - at: 2m
    says: "Network team: the link between the rooms is back whenever you want it."
hints:
  - How many votes does a leader of six need, and how many does each room have?
  - No server has taken a write since the partition, so there is one history. Only the link is missing.
questions:
  - Would five servers, or seven with one at a third site, have kept a quorum?
  - Which of our checks relies on `ruok`?
answer: >
  A leader of six needs four votes, and each room has three. It is an outage, not a split brain: repair the
  link. A shorter list in each room would make two ensembles.
mistake:
  - force a
  - force b
  - force c
  - force d
  - force e
  - force f
  - wait 90s
