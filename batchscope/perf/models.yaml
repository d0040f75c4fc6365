# Sizes from the models' public config.json files, by hub id. `also` names others of the same shape.
meta-llama/Llama-3.2-1B-Instruct:
  {model_type: llama, num_hidden_layers: 16, hidden_size: 2048, intermediate_size: 8192, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072, tie_word_embeddings: true}
meta-llama/Llama-3.2-3B-Instruct:
  {model_type: llama, num_hidden_layers: 28, hidden_size: 3072, intermediate_size: 8192, num_attention_heads: 24,
   num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072, tie_word_embeddings: true}
meta-llama/Llama-3.1-8B-Instruct:
  {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
meta-llama/Llama-3.3-70B-Instruct:
  {model_type: llama, num_hidden_layers: 80, hidden_size: 8192, intermediate_size: 28672, num_attention_heads: 64,
   num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072, also: [meta-llama/Llama-3.1-70B-Instruct]}
meta-llama/Llama-3.1-405B-Instruct:
  {model_type: llama, num_hidden_layers: 126, hidden_size: 16384, intermediate_size: 53248, num_attention_heads: 128,
   num_key_value_heads: 8, vocab_size: 128256, max_position_embeddings: 131072}
mistralai/Mistral-7B-Instruct-v0.3:
  {model_type: mistral, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 32768, max_position_embeddings: 32768}
mistralai/Mixtral-8x7B-Instruct-v0.1:
  {model_type: mixtral, num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 14336, num_attention_heads: 32,
   num_key_value_heads: 8, vocab_size: 32000, max_position_embeddings: 32768, num_experts: 8, num_experts_per_tok: 2}
Qwen/Qwen2.5-7B-Instruct:
  {model_type: qwen2, num_hidden_layers: 28, hidden_size: 3584, intermediate_size: 18944, num_attention_heads: 28,
   num_key_value_heads: 4, vocab_size: 152064, max_position_embeddings: 32768}
Qwen/Qwen2.5-32B-Instruct:
  {model_type: qwen2, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 27648, num_attention_heads: 40,
   num_key_value_heads: 8, vocab_size: 152064, max_position_embeddings: 32768}
Qwen/Qwen2.5-72B-Instruct:
  {model_type: qwen2, num_hidden_layers: 80, hidden_size: 8192, intermediate_size: 29568, num_attention_heads: 64,
   num_key_value_heads: 8, vocab_size: 152064, max_position_embeddings: 32768}
Qwen/Qwen3-8B:
  {model_type: qwen3, num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 12288, num_attention_heads: 32,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960}
Qwen/Qwen3-14B:
  {model_type: qwen3, num_hidden_layers: 40, hidden_size: 5120, intermediate_size: 17408, num_attention_heads: 40,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960}
Qwen/Qwen3-32B:
  {model_type: qwen3, num_hidden_layers: 64, hidden_size: 5120, intermediate_size: 25600, num_attention_heads: 64,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960}
Qwen/Qwen3-30B-A3B: &qwen3-30b
  {model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, num_attention_heads: 32, num_key_value_heads: 4,
   head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960, num_experts: 128, num_experts_per_tok: 8,
   moe_intermediate_size: 768}
Qwen/Qwen3-30B-A3B-Instruct-2507:
  {<<: *qwen3-30b, max_position_embeddings: 262144}
Qwen/Qwen3-235B-A22B: &qwen3-235b
  {model_type: qwen3_moe, num_hidden_layers: 94, hidden_size: 4096, num_attention_heads: 64, num_key_value_heads: 4,
   head_dim: 128, vocab_size: 151936, max_position_embeddings: 40960, num_experts: 128, num_experts_per_tok: 8,
   moe_intermediate_size: 1536}
Qwen/Qwen3-235B-A22B-Instruct-2507:
  {<<: *qwen3-235b, max_position_embeddings: 262144}
Qwen/Qwen3-Next-80B-A3B-Instruct:
  {model_type: qwen3_next, num_hidden_layers: 48, hidden_size: 2048, num_attention_heads: 16, num_key_value_heads: 2,
   head_dim: 256, vocab_size: 151936, max_position_embeddings: 262144, num_experts: 512, num_experts_per_tok: 10,
   moe_intermediate_size: 512, shared_expert_intermediate_size: 512, linear_num_key_heads: 16}
google/gemma-3-12b-it:
  {model_type: gemma3_text, num_hidden_layers: 48, hidden_size: 3840, intermediate_size: 15360, num_attention_heads: 16,
   num_key_value_heads: 8, sliding_window: 1024, vision_config: {}}
google/gemma-3-27b-it:
  {model_type: gemma3_text, num_hidden_layers: 62, hidden_size: 5376, intermediate_size: 21504, num_attention_heads: 32,
   num_key_value_heads: 16, head_dim: 128, sliding_window: 1024, vision_config: {}}
google/gemma-4-26B-A4B-it:
  {model_type: gemma4_text, num_hidden_layers: 30, hidden_size: 2816, intermediate_size: 2112, num_attention_heads: 16,
   num_key_value_heads: 8, head_dim: 256, vocab_size: 262144, max_position_embeddings: 262144, tie_word_embeddings: true,
   sliding_window: 1024, global_head_dim: 512, num_global_key_value_heads: 2, attention_k_eq_v: true,
   enable_moe_block: true, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 704, vision_config: {}}
openai/gpt-oss-20b: &gpt-oss
  {model_type: gpt_oss, num_hidden_layers: 24, hidden_size: 2880, intermediate_size: 2880, num_attention_heads: 64,
   num_key_value_heads: 8, head_dim: 64, vocab_size: 201088, max_position_embeddings: 131072, sliding_window: 128,
   num_experts: 32, num_experts_per_tok: 4, quantization_config: {quant_method: mxfp4, modules_to_not_convert: [self_attn]}}
openai/gpt-oss-120b:
  {<<: *gpt-oss, num_hidden_layers: 36, num_experts: 128}
deepseek-ai/DeepSeek-R1:
  {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, intermediate_size: 18432, num_attention_heads: 128,
   vocab_size: 129280, max_position_embeddings: 163840, kv_lora_rank: 512, q_lora_rank: 1536, first_k_dense_replace: 3,
   num_experts: 256, num_experts_per_tok: 8, n_shared_experts: 1, moe_intermediate_size: 2048,
   quantization_config: {quant_method: fp8}, also: [deepseek-ai/DeepSeek-V3, deepseek-ai/DeepSeek-V3.1]}
MiniMaxAI/MiniMax-M2.5:
  {model_type: minimax_m2, num_hidden_layers: 62, hidden_size: 3072, intermediate_size: 1536, num_attention_heads: 48,
   num_key_value_heads: 8, head_dim: 128, vocab_size: 200064, max_position_embeddings: 196608, num_experts: 256,
   num_experts_per_tok: 8, quantization_config: {quant_method: fp8}, also: [MiniMaxAI/MiniMax-M2]}
