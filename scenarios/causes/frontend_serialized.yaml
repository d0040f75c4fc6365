# As with too few BLS instances. The fix: --frontend-limit 0
description: A front end that lets few through
load:
  concurrency: [4, 32]
  requests: 64
  isl: 64
  osl: 32
engine:
  model: llama-3.1-8b
  frontend_limit: 4
