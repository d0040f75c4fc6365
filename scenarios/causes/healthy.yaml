# No limit binds, for comparison.
description: A healthy engine
load:
  concurrency: [4, 32]
  isl: 64
  osl: 32
engine:
  model: llama-3.1-8b
