# As in tensorrtllm_backend#442: do two clients overlap, or does the second wait for the first?
# They overlap if the effective batch at 2 clients is near 2.
#
#   diagnose sweep --scenario scenarios/two-clients.yaml --url grpc://127.0.0.1:8001
#   diagnose sweep --scenario scenarios/two-clients.yaml --device sim --frontend-limit 1   they do not
description: Two clients that should overlap
load:
  concurrency: [1, 2]
  requests: 6
  isl: 32
  osl: 100
