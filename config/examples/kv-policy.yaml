# For --kv-policy, or a rollout's `kv:` section. Rules replace the tier's policy; later rules win.
tier: balanced
window: 128
policies:
  - layers: [0, 2]  # the first two layers keep 8-bit keys
    kind: keys
    candidates: [M0/affine/8]
  - kind: values  # the first mode within the error budget; float16 if none is
    candidates: [M1/lut/3, T3/turbo3/3, M0/symmetric/4]
    max_error: 0.2
