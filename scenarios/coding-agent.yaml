# Coding agents: a long system prompt with tools, and a history that grows by a tool's result at each turn.
# It needs a context of 131,072 tokens. A level's concurrency is the agents that are at work at once.
#
#   diagnose sweep --scenario coding-agent --url http://127.0.0.1:8000
description: Coding agents with long histories
load:
  protocol: openai-chat
  concurrency: [2, 8, 24]
  turns: 16-32
  think_time: lognormal:5,8
  prefix_tokens: 17000
  isl: lognormal:2000,2500
  osl: lognormal:300,300
