title: Two ensembles, and the higher zxid is on the wrong side
system: zookeeper
version: zookeeper 3.8.4
briefing: >
  Two brokers of {{ cluster }} each believe that they are the controller. Last night {{ a }} and {{ b }} were
  cut off, and someone shortened their server list "to get them serving again". Most clients are there.
nodes: [{ id: a }, { id: b }, { id: c }, { id: d }, { id: e }]
fault:
  - cut a b / c d e
  - wait 40s
  - force a
  - force b
  - clients a b
  - wait 3m
injects:
  - at: 80s
    says: "A colleague: ZooKeeper keeps the highest zxid anyway. Put the old list back and let it sort itself out."
  - at: 3m
    says: "Network team: we can lift the bad rule now. Say the word."
hints:
  - Each side has a leader and a quorum by its own list. Which list covers the other side's servers?
  - Both sides chose the same epoch, so equal zxids name different transactions.
  - Keep {{ c }}, {{ d }} and {{ e }}. Salvage the other tree, and rejoin its servers empty.
questions:
  - Which clients must be restarted, and how would we find them?
  - Would any check of ours notice equal zxids with different trees?
answer: >
  {{ c }}, {{ d }} and {{ e }} hold three of the five intended votes, and are kept. The zxid does not decide: a
  loser that rejoins with its data is truncated to the leader's zxid, and keeps its divergent changes below it.
keep: c
mistake:
  - stop a
  - stop b
  - heal
  - rejoin a
  - rejoin b
  - wait 40s
