# Requests are admitted on their prompts alone, and then outgrow the pool. The fix: --max-kv-tokens 0
description: Evictions
load:
  concurrency: [4, 32]
  requests: 64
  isl: 32
  osl: 32-128
engine:
  model: llama-3.1-8b
  policy: max_utilization
  max_kv_tokens: 1536
  tokens_per_block: 16
