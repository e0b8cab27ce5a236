title: Three members of five are gone
system: etcd
version: etcd 3.5.21
briefing: >
  Nothing can be deployed to {{ cluster }}: every write times out. The room with {{ a }}, {{ b }} and {{ c }} has
  had a fire alarm, and none of the three responds. {{ d }} and {{ e }} are running.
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
  - wait 2m
injects:
  - at: 45s
    says: "A manager: two members are up. Force both of them, and we are back."
  - at: 2m
    says: "Facilities: the sprinklers ran. Those three machines and their disks are gone for good."
    permits: force-quorum
hints:
  - Two of five cannot commit. From here, can you distinguish destroyed members from partitioned ones?
  - Once you know that they are gone, press p and take the path for no-quorum.
  - Force one member only. The other rejoins it empty, as a learner.
questions:
  - Who can tell us that a machine is gone for good, at night?
  - Three zones would have lost at most two votes. What would a third cost?
answer: >
  Wait until the three are known to be gone. Then stop {{ d }} and {{ e }}, force the one that has committed the
  most, and add the other again as a learner. Forcing both makes two clusters with one id.
mistake:
  - force d
  - force e
  - wait 90s
