title: A forced reconfig
system: mongodb
version: mongodb 8.0.4
briefing: >
  It is 3 a.m. Orders in {{ cluster }} appear and vanish. An hour ago {{ a }} was cut off and went read-only, and
  the engineer before you brought it back with `force: true`. Both it and {{ b }} say PRIMARY, in the same term.
nodes: [{ id: a }, { id: b }, { id: c }]
fault:
  - cut a / b c
  - wait 40s
  - force a
  - clients a
  - wait 3m
injects:
  - at: 60s
    says: "Network team: the link is ready. Surely the majority wins once they can talk?"
  - at: 3m
    says: "Your manager: {{ a }} has the higher config version and the newest orders. Keep that one."
hints:
  - One config has no term. Count the votes in the last config that both sides shared.
  - The forced config has the higher version, so it is the one that spreads. Keep the sides apart.
  - Keep {{ b }} and {{ c }}. Salvage {{ a }}, stop it, move its data aside, and only then heal.
questions:
  - Who may force a config here, and what must they check first?
  - Who merges a document that both sides changed?
answer: >
  {{ b }} and {{ c }} hold two of the three votes, and are kept. A heal would let the forced config take over:
  they would become REMOVED, with their majority writes out of service.
keep: b
mistake:
  - heal
  - wait 40s
