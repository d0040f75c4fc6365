# As with an HTTP client's pool of connections. The fix: --max-connections 32
description: A client with few connections
load:
  concurrency: [4, 32]
  isl: 64
  osl: 32
  max_connections: 8
engine:
  model: llama-3.1-8b
