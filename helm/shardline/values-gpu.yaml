# One GPU a worker, and up to four workers as the queue grows.
rollouts:
  chat:
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    device: cuda
    replicas: {min: 1, max: 4}

workers:
  replicas: 1
  maxReplicas: 4
  resources:
    requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
    limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
