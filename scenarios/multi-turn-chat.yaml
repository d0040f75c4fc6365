# People who chat: one system prompt, short messages, longer replies, and a pause to read each.
# A level's concurrency is the conversations that are live at once.
#
#   diagnose sweep --scenario multi-turn-chat --url http://127.0.0.1:8000
description: Chats of several turns
load:
  protocol: openai-chat
  concurrency: [16, 64, 256]
  turns: 2-12
  think_time: exponential:10
  prefix_tokens: 800
  isl: lognormal:120,150
  osl: lognormal:250,150
