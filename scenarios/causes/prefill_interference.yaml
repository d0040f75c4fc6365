# One prompt in four is long, and enters in one step. The fix: --chunked-prefill --max-num-tokens 512
description: Long prompts stall decoding
load:
  concurrency: [8]
  requests: 32
  isl: 64:3,24000:1
  osl: 32-96
engine:
  model: llama-3.1-8b
  max_num_tokens: 32768
  chunked_prefill: false
