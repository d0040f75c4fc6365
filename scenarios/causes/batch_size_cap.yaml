# The fix: --max-batch-size 32
description: A low limit on the batch
load:
  concurrency: [4, 32]
  isl: 64
  osl: 32
engine:
  model: llama-3.1-8b
  max_batch_size: 8
