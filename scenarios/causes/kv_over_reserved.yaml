# Clients allow 60,000 tokens, and a stop string ends each reply within about 100. The fix: --osl 128
description: A generous max_tokens
load:
  concurrency: [4, 32]
  isl: 64
  osl: 60000
  extra_body: {stop: "00", temperature: 1}
engine:
  model: llama-3.1-8b
