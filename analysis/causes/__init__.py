"""Private: a module for each cause. None knows another cause, or a server by name."""

from batchscope.analysis.causes import (
    adapter_cap,
    batch_size_cap,
    client_limited,
    compute_saturated,
    device_throttled,
    engine_stalled,
    frontend_serialized,
    host_bound,
    interconnect_bound,
    kv_over_reserved,
    kv_pool_exhausted,
    kv_transfer_bound,
    preemption_thrash,
    prefill_interference,
    prefix_cache_missed,
    replica_imbalance,
    speculation_wasted,
    static_batching,
    token_budget_cap,
    weights_offloaded,
)

__all__: list[str] = []

# Of two that fit the evidence equally, the earlier is named.
CAUSES = [
    engine_stalled.assess,
    replica_imbalance.assess,
    frontend_serialized.assess,
    client_limited.assess,
    preemption_thrash.assess,
    kv_transfer_bound.assess,
    adapter_cap.assess,
    kv_pool_exhausted.assess,
    static_batching.assess,
    batch_size_cap.assess,
    token_budget_cap.assess,
    kv_over_reserved.assess,
    prefix_cache_missed.assess,
    speculation_wasted.assess,
    weights_offloaded.assess,
    device_throttled.assess,
    interconnect_bound.assess,
    host_bound.assess,
    prefill_interference.assess,
    compute_saturated.assess,
]
