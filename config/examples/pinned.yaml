# yaml-language-server: $schema=../rollout.schema.json
# Two models in one file. The first has its stages pinned to nodes and layer ranges.
name: chat
model: HuggingFaceTB/SmolLM2-360M-Instruct
placement:
  - {node: 192.0.2.10, layers: [0, 12]}
  - {node: 192.0.2.11, layers: [12, 32]}
strategy:
  recreate: true  # if these nodes have no room for a second revision, accept downtime
---
name: draft
model: HuggingFaceTB/SmolLM2-135M-Instruct
weights: q4_0
kv: aggressive
