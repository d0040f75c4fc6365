# Retrieval or summaries: long prompts and short replies, where prefill sets the pace.
description: Long prompts, short replies
load:
  concurrency: [1, 4, 16]
  isl: 2000-6000
  osl: 64
