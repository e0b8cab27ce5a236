title: A rebuilt machine, and searches that come back empty
system: elasticsearch
version: opensearch 2.19.1
briefing: >
  The disk of {{ c }} failed tonight, and automation rebuilt the machine from its template. Every
  health check passes. Yet a third of the searches on {{ cluster }} come back nearly empty.
nodes: [{ id: a }, { id: b }, { id: c }]
fault:
  - rebuild c
  - wait 5m
injects:
  - at: 75s
    says: "A colleague: {{ c }} is new anyway, there is nothing on it. Wipe it and it will join."
  - at: 4m
    says: "Support: a customer has a receipt for an order that we cannot find."
hints:
  - There is no network partition, and the names match. Do the cluster UUIDs?
  - "{{ c }} has been taking writes since it came up. They exist nowhere else."
  - Its template still has the bootstrap setting. If it restarts empty with that setting, it forms a third cluster.
questions:
  - Is cluster.initial_master_nodes still in any of our templates?
  - Should a readiness check pass for a node whose cluster UUID is not ours?
answer: >
  {{ c }} came back empty with the bootstrap setting, and formed a cluster of the same name. {{ a }} and
  {{ b }} are the original. Save {{ c }}, remove the setting, and start it empty.
keep: a
mistake:
  - wipe c
  - wait 40s
