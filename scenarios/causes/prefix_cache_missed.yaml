# Nine tenths of each prompt are shared, and the cache is off. The fix: --prefix-cache
description: A shared prefix is computed for every request
load:
  concurrency: [16]
  requests: 64
  isl: 4000
  prefix_tokens: 3600
  osl: 32
engine:
  model: llama-3.1-8b
  prefix_cache: false
