# Each request claims 3 of the pool's 24 blocks. The fix: --max-kv-tokens 0
description: A capped KV pool
load:
  concurrency: [4, 32]
  isl: 64
  osl: 32
engine:
  model: llama-3.1-8b
  max_kv_tokens: 768
