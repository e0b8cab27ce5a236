title: Three against two
system: zookeeper
version: zookeeper 3.9.3
briefing: >
  Clients of the {{ cluster }} ZooKeeper in one rack cannot connect. {{ a }} was the leader, and is in that
  rack with {{ b }}. Someone in the channel has already typed the words "split brain".
nodes: [{ id: a }, { id: b }, { id: c }, { id: d }, { id: e }]
fault:
  - cut a b / c d e
  - wait 2m
injects:
  - at: 60s
    says: "The rack's team: our two servers are fine. Can we not run them as an ensemble until the link is back?"
hints:
  - Which side has a leader, and does it have a majority of the five?
  - Servers without a leader take no writes. Repair the link, and wipe nothing.
questions:
  - Do our clients list all five servers, or only those nearby?
  - Who may edit a server list during an incident?
answer: >
  It is a plain partition. {{ c }}, {{ d }} and {{ e }} elected a leader; {{ a }} and {{ b }} refuse clients,
  as they should, and catch up once the link is back.
keep: c
mistake:
  - force a
  - force b
  - wait 90s
