# Short replies wait for the batch's longest. The fix: --policy guaranteed_no_evict
description: Static batches
load:
  concurrency: [4, 32]
  isl: 64
  osl: 8-96
engine:
  model: llama-3.1-8b
  policy: static_batch
