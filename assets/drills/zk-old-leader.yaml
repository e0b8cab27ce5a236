title: The old leader wakes up
system: zookeeper
version: zookeeper 3.8.4
briefing: >
  An alert says that the {{ cluster }} ZooKeeper has two leaders. The host of {{ a }} was frozen for a while
  during a migration, and {{ a }} now reports four synced followers. The other leader reports two.
nodes: [{ id: a, role: slow }, { id: b, role: slow }, { id: c }, { id: d }, { id: e }]
fault:
  - cut a b / c d e
  - pause a
  - wait 50s
  - resume a
  - wait 10s
injects:
  - at: 50s
    says: "A colleague: {{ a }} has more followers, so it is the real one. Restart the other three, empty?"
hints:
  - Both have the same server list. Compare their epochs, and check which leader each follower reports.
  - "{{ a }} has committed nothing since the partition. Its count of followers is only out of date."
questions:
  - Why is syncLimit so high on two of these servers?
  - Should "two leaders" page someone, or "two server lists"?
answer: >
  {{ a }} is a stale leader, fenced by its older epoch: it can commit nothing. There is one history, with
  {{ c }}, {{ d }} and {{ e }}. Repair the link.
keep: c
mistake:
  - wipe c
  - wipe d
  - wipe e
  - wait 60s
