# yaml-language-server: $schema=../rollout.schema.json
# One to four replicas on GPUs, following the queue. Ray's autoscaler is asked for the nodes.
name: chat
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
device: cuda
replicas: {min: 1, max: 4}
