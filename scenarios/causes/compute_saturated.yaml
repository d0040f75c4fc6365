# Nothing is misconfigured, and nothing fixes it.
description: A full device
load:
  concurrency: [1, 16, 32]
  isl: 2048
  osl: 16
engine:
  model: llama-3.1-8b
