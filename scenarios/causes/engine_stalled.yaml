# The engine hangs in mid-level, and the requests in it time out, so the sweep exits 3. The fix: --stall-after 0
description: A hung engine
load:
  concurrency: [8]
  requests: 32
  isl: 64
  osl: 32
  stall_timeout: 5
engine:
  model: llama-3.1-8b
  stall_after: 120
