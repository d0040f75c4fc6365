"""A vLLM platform plugin for a card that is not there. Written against vLLM 0.36.0.

The API server, scheduler, KV manager, prefix cache, logs and metrics are vLLM's own. Only the worker is ours.
"""

import os

from vllm.platforms.interface import Platform, PlatformEnum

CARD_BYTES = int(float(os.environ.get("STANDIN_CARD_GIB", 80)) * 2**30)


def register():
    return "vllm_standin.StandInPlatform"


class StandInPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_type = "cuda"  # vLLM words its log by this
    device_name = "standin"
    dist_backend = "gloo"
    device_control_env_var = "STANDIN_VISIBLE_DEVICES"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "stand-in"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return CARD_BYTES  # decides the defaults of --max-num-seqs and --max-num-batched-tokens

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm_standin_worker.Worker"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False
