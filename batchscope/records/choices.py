"""The values that flags choose from. Standard library only: --help imports this."""

from enum import StrEnum


class Device(StrEnum):
    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"
    SIM = "sim"


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class Quant(StrEnum):
    NONE = "none"
    FP8 = "fp8"


class Precision(StrEnum):
    """Of a deployment's weights or KV cache. Our own engine has only those of `Quant`."""

    BF16 = "bf16"
    FP8 = "fp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    INT4 = "int4"


class Backend(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    AUTODEPLOY = "autodeploy"


class RmsNorm(StrEnum):
    FLASHINFER = "flashinfer"
    TRITON = "triton"
    TORCH = "torch"


class Policy(StrEnum):
    GUARANTEED_NO_EVICT = "guaranteed_no_evict"
    MAX_UTILIZATION = "max_utilization"
    STATIC_BATCH = "static_batch"


class WireProtocol(StrEnum):
    OPENAI_CHAT = "openai-chat"
    OPENAI_COMPLETIONS = "openai-completions"
    TRITON_GENERATE = "triton-generate"
    TRITON_GRPC = "triton-grpc"
    TGI = "tgi"


class Arrivals(StrEnum):
    POISSON = "poisson"
    CONSTANT = "constant"
    BURSTY = "bursty"


class Search(StrEnum):
    KNEE = "knee"
    SLO = "slo"


class DriverKind(StrEnum):
    ASYNCIO = "asyncio"
    LOCUST = "locust"


class LogFormat(StrEnum):
    JSONL = "jsonl"
    TRITON = "triton"


class ReportFormat(StrEnum):
    HTML = "html"
    NOTEBOOK = "ipynb"
    MARKDOWN = "md"
    CSV = "csv"
    PERFETTO = "perfetto"
