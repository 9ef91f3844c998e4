# yaml-language-server: $schema=../rollout.schema.json
# A small model split in two. On a cluster of two nodes, each takes a stage.
name: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: 2
