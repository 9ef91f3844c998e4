# yaml-language-server: $schema=../rollout.schema.json
# Apply this over two-stages.yaml: traffic moves to the larger model by steps, or comes back if a gate fails.
apiVersion: shardline/v1
kind: ModelRollout
name: chat
model: HuggingFaceTB/SmolLM2-360M-Instruct
weights: q8_0
stages: 2
kv: {tier: balanced, memory: 512MiB}
strategy:
  steps:
    - {traffic: 10, hold: 30s}
    - {traffic: 50, hold: 30s}
  gates:
    max_error_rate: 0.01
    max_latency_ratio: 4.0  # the new model has nearly three times the weights
    min_requests: 0
    max_loss_ratio: 1.25
