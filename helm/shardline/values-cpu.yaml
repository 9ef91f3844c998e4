# A small model split over two CPU workers.
rollouts:
  chat:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    weights: q8_0
    stages: 2

workers:
  replicas: 2
  maxReplicas: 2
