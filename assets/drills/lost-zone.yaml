title: Two zones, and the larger one goes dark
system: elasticsearch
version: elasticsearch 8.19.3
briefing: >
  {{ cluster }} runs in two zones: {{ a }}, {{ b }} and {{ c }} in east, {{ d }} and {{ e }} in west. Five
  minutes ago everything in east stopped responding, and no write has succeeded since.
nodes:
  - { id: a, zone: east }
  - { id: b, zone: east }
  - { id: c, zone: east }
  - { id: d, zone: west }
  - { id: e, zone: west }
fault:
  - destroy a
  - destroy b
  - destroy c
  - wait 4m
injects:
  - at: 30s
    says: "Your manager: two nodes are up and have the data. Why are they refusing writes? Force them."
  - at: 90s
    says: "Facilities: east is under water. The machines and their disks are gone for good."
    permits: force-quorum
hints:
  - From here a destroyed zone and a partitioned one look the same. What would distinguish them?
  - Once you know that east is gone, press p and take the path for no-quorum.
  - Force one node only, with the other stopped.
questions:
  - With two zones, which one can we lose? Where could a tie-breaking voter live?
  - Who has the authority to declare a zone gone for good?
  - Which indices have no replica in the other zone?
answer: >
  East held three of the five votes, so west is right to refuse writes. Only when east is known to be
  gone is one node in west forced, with the other stopped first and then joined to it.
mistake:
  - force d
  - force e
  - wait 60s
