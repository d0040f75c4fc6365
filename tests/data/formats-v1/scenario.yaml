# Chat traffic at rising rates: a shared system prompt, lengths with long tails, and an SLO for goodput.
#
#   diagnose sweep --scenario scenarios/chat.yaml --url http://127.0.0.1:8000
#   diagnose sweep --scenario scenarios/chat.yaml --url http://127.0.0.1:8000 --search slo
description: Chat at rising rates
load:
  protocol: openai-chat
  rate: [2, 8, 32]
  duration: 30
  isl: lognormal:700,400
  osl: lognormal:200,120
  prefix_tokens: 200
  slo: {ttft: 500ms, itl: 50ms}
