# A prompt takes several steps to enter. The fix: --max-num-tokens 8192
description: A small token budget
load:
  concurrency: [4, 32]
  isl: 128
  osl: 16
engine:
  model: llama-3.1-8b
  max_num_tokens: 64
  tokens_per_block: 16
