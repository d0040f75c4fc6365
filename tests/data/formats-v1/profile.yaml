format_version: 1
device: NVIDIA H100 80GB HBM3
model: llama-3.1-8b
uncertainty: 1.15
memory_gib: 79.18
runtime_gib: 1.18
ceilings: {memory_tb_per_s: 3.03, matmul_tflop_per_s: 678.0}
steps:
- {requests: 1, new_tokens: 1, context: 192, ms: 6.1}
- {requests: 4, new_tokens: 1, context: 192, ms: 6.1}
- {requests: 16, new_tokens: 1, context: 192, ms: 6.5}
- {requests: 50, new_tokens: 1, context: 192, ms: 6.9}
- {requests: 100, new_tokens: 1, context: 192, ms: 7.6}
- {requests: 256, new_tokens: 1, context: 192, ms: 10.5}
- {requests: 512, new_tokens: 1, context: 192, ms: 17.6}
- {requests: 1000, new_tokens: 1, context: 192, ms: 34.7}
- {requests: 1, new_tokens: 1, context: 2048, ms: 6.3}
- {requests: 16, new_tokens: 1, context: 2048, ms: 7.7}
- {requests: 64, new_tokens: 1, context: 2048, ms: 11.8}
- {requests: 128, new_tokens: 1, context: 2048, ms: 17.6}
- {requests: 1, new_tokens: 128, context: 128, ms: 6.8}
- {requests: 4, new_tokens: 128, context: 128, ms: 12.2}
- {requests: 16, new_tokens: 128, context: 128, ms: 47.9}
- {requests: 64, new_tokens: 128, context: 128, ms: 183.7}
- {requests: 128, new_tokens: 128, context: 128, ms: 365.4}
- {requests: 1, new_tokens: 2048, context: 2048, ms: 51.7}
- {requests: 4, new_tokens: 2048, context: 2048, ms: 199.5}
