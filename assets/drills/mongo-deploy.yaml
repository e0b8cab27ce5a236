title: A deploy during a rolling upgrade
system: mongodb
version: mongodb 7.0.14
briefing: >
  The new release of the {{ cluster }} application went out ten minutes ago, and its writes now time out; reads
  work. The database team says that nothing is wrong. You are on the application's network.
nodes: [{ id: a }, { id: b }, { id: c }]
fault:
  - block b
  - upgrade c
  - wait 40s
  - upgrade b
  - wait 40s
  - restart a
  - wait 40s
injects:
  - at: 30s
    says: "Your manager: there is no primary that we can see. Force one of the two that we can reach."
  - at: 70s
    says: "Network team: the new subnet was never allowed to reach {{ b }}. It did not matter until now. Fixing it."
  - at: 100s
    do: [heal]
hints:
  - Which primary do the responding members report, and can they reach it?
  - The versions differ. An upgrade moves the primary, and it moved to a member that this network never reached.
questions:
  - Would our pre-deploy check have connected to every member that can become primary?
  - Does our health check write, or only read?
answer: >
  The replica set is healthy, and in the middle of an upgrade. {{ b }} became primary, and only the application's
  network cannot reach it. Open that path. Forcing a config would make a second primary.
mistake:
  - cut a / b c
  - force a
  - wait 2m
