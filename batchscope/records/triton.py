"""The keys of Triton's iteration line, which the engine writes and a reader reads."""

ACTIVE = "Active Request Count"
ITERATION = "Iteration Counter"
MAX_REQUESTS = "Max Request Count"
TIMESTAMP = "Timestamp"
CONTEXT = "Context Requests"
GENERATION = "Generation Requests"
MICRO_BATCH = "MicroBatch ID"
PAUSED = "Paused Requests"
SCHEDULED = "Scheduled Requests"
CONTEXT_TOKENS = "Total Context Tokens"
FREE_BLOCKS = "Free KV cache blocks"
MAX_BLOCKS = "Max KV cache blocks"
TOKENS_PER_BLOCK = "Tokens per KV cache block"
USED_BLOCKS = "Used KV cache blocks"
# Only the static-batching (V1) runtime prints these two.
EMPTY_SLOTS = "Empty Generation Slots"
GENERATION_TOKENS = "Total Generation Tokens"
# Ours: Triton has no such key.
SIMULATED = "Simulated"

TIMESTAMP_FORMAT = "%m-%d-%Y %H:%M:%S.%f"
