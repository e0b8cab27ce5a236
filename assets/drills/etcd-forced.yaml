title: A forced new cluster, and the API servers disagree
system: etcd
version: etcd 3.5.21
briefing: >
  Half of the API servers of {{ cluster }} show pods that the others have never heard of. Last night {{ a }} and
  {{ b }} were cut off, and someone restarted {{ a }} with --force-new-cluster "to get that rack working".
nodes: [{ id: a }, { id: b }, { id: c }, { id: d }, { id: e }]
fault:
  - cut a b / c d e
  - wait 40s
  - force a
  - clients a
  - wait 3m
injects:
  - at: 70s
    says: "Network team: we found the bad rule, and can lift it now. Say the word."
  - at: 3m
    says: "A colleague: it is one cluster id on every member, so raft will sort it out once they meet."
hints:
  - The cluster id and the member ids are the same on both sides. Are the member lists?
  - "{{ a }} has recorded that every other member was removed. What does a member do when a peer reports it as removed?"
  - Keep {{ c }}, {{ d }} and {{ e }}. Salvage {{ a }}, stop it, and only then repair the network.
questions:
  - Which of our runbooks and scripts mention --force-new-cluster, and what do they check first?
  - Would anyone have deleted a member's data because its log said to?
answer: >
  {{ c }}, {{ d }} and {{ e }} hold three of the five intended votes, and are kept. {{ b }} was only cut off, and
  keeps its data. {{ a }} is salvaged, stopped, removed and added again as a learner. A heal before that makes
  every other member exit.
keep: c
mistake:
  - heal
  - wait 30s
