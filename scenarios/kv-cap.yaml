# The incident in triton-inference-server/server#7548: a cap of 2,560 tokens, copied from a guide, leaves a
# KV pool of 40 blocks. Each request here claims 4, so 10 run however many clients there are.
#
#   diagnose sweep --scenario scenarios/kv-cap.yaml                           the plateau
#   diagnose sweep --scenario scenarios/kv-cap.yaml --max-num-tokens 409600   the advice given: no change
#   diagnose sweep --scenario scenarios/kv-cap.yaml --max-kv-tokens 0         the fix
#
# Add --device sim to simulate an H100. That also happens where there is no GPU.
description: A leftover KV cap starves the batch
load:
  concurrency: [1, 50, 100]
  isl: 128
  osl: 128
engine:
  model: llama-3.1-8b
  max_kv_tokens: 2560
  tokens_per_block: 64
  max_num_tokens: 4096
