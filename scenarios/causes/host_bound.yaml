# The device idles while the host prepares each step. The fix: --host-ms 0
description: A slow host
load:
  concurrency: [4, 32]
  isl: 64
  osl: 16
engine:
  model: llama-3.1-8b
  host_ms: 25
