"""The names of facts, so that a misspelt name is an error both in the code and in a rule."""

from __future__ import annotations

from collections.abc import Collection

_CHOICES: dict[str, list[str]] = {}  # every key, with its allowed values if there is a fixed list
VERSION_KEYS: set[str] = set()


def _define(key: str, choices: str = "", *, is_version: bool = False) -> str:
    _CHOICES[key] = choices.split()
    if is_version:
        VERSION_KEYS.add(key)
    return key


class Key:
    """Every fact with a fixed name. docs/writing-a-rule.md says what each one means."""

    PYTHON = _define("python", is_version=True)
    PYTHON_ENV = _define("python.env", "conda venv uv")
    DRIVER = _define("driver", is_version=True)
    DRIVER_CUDA = _define("driver.cuda", is_version=True)
    MODEL = _define("model")
    MODEL_ARCHITECTURE = _define("model.architecture")
    MODEL_CONFIG_IN_SGLANG = _define("model.config_in_sglang")
    MODEL_CONFIG_IN_VLLM = _define("model.config_in_vllm")
    MODEL_HEADS = _define("model.heads")
    MODEL_IN_LIGER = _define("model.in_liger")
    MODEL_IN_SGLANG = _define("model.in_sglang")
    MODEL_IN_SWIFT = _define("model.in_swift")
    MODEL_IN_TRANSFORMERS = _define("model.in_transformers")
    MODEL_IN_VLLM = _define("model.in_vllm")
    MODEL_KNOWN_BY = _define("model.known_by", "config name guess")
    MODEL_KV_HEADS = _define("model.kv_heads")
    MODEL_MOE = _define("model.moe")
    MODEL_NAME = _define("model.name")
    MODEL_PARAMETERS = _define("model.parameters")
    MODEL_QUANTIZED = _define("model.quantized")
    MODEL_REMOTE_CODE = _define("model.remote_code")
    MODEL_ROPE = _define("model.rope")
    MODEL_TYPE = _define("model.type")
    MODEL_UNLISTED = _define("model.unlisted")
    MODEL_VISION = _define("model.vision")
    GPU_CC = _define("gpu.cc", is_version=True)
    GPU_COUNT = _define("gpu.count")
    GPU_FABRIC = _define("gpu.fabric", "ready not-started in-progress failed")
    GPU_MEMORY_MIB = _define("gpu.memory_mib")
    GPU_MIG = _define("gpu.mig")
    GPU_MIXED = _define("gpu.mixed")
    GPU_NAME = _define("gpu.name")
    GPU_NVLINK = _define("gpu.nvlink")
    GPU_NVSWITCH = _define("gpu.nvswitch")
    GPU_P2P = _define("gpu.p2p")
    HOST_ARCH = _define("host.arch", "x86_64 aarch64")
    HOST_CONTAINER = _define("host.container")
    HOST_EXTENSIONS_CACHE_REMOTE = _define("host.extensions_cache_remote")
    HOST_FLASHINFER_CACHE_REMOTE = _define("host.flashinfer_cache_remote")
    HOST_GLIBC = _define("host.glibc", is_version=True)
    HOST_HOSTNAME_LOOPBACK = _define("host.hostname_loopback")
    HOST_INFINIBAND = _define("host.infiniband")
    HOST_IOMMU = _define("host.iommu")
    HOST_KERNEL = _define("host.kernel", is_version=True)
    HOST_MEMLOCK_MIB = _define("host.memlock_mib")
    HOST_NODE = _define("host.node")
    HOST_NUMA = _define("host.numa")
    HOST_NVCC = _define("host.nvcc", is_version=True)
    HOST_REMOVE_IPC = _define("host.remove_ipc")
    HOST_ROLE = _define("host.role")
    HOST_SHM_MIB = _define("host.shm_mib")
    HOST_STACK_MIB = _define("host.stack_mib")
    HOST_TRITON_CACHE_REMOTE = _define("host.triton_cache_remote")
    HOST_VIRTUAL = _define("host.virtual")
    TORCH_CUDA = _define("torch.cuda", is_version=True)
    TORCH_CXX11_ABI = _define("torch.cxx11_abi")
    TORCH_FITS_FLASH_ATTN = _define("torch.fits_flash_attn")
    VLLM_CUDA = _define("vllm.cuda", is_version=True)
    NCCL_CUDA = _define("nccl.cuda", is_version=True)
    LAUNCH_ASYNC_ENGINE = _define("launch.async_engine")
    LAUNCH_ATTENTION = _define(
        "launch.attention",
        "flash_attention_2 flash_attention_3 flash_attention_4 flashinfer xformers sdpa eager",
    )
    LAUNCH_CASCADE_ATTENTION = _define("launch.cascade_attention")
    LAUNCH_CUSTOM_ALL_REDUCE = _define("launch.custom_all_reduce")
    LAUNCH_DATA_PARALLEL = _define("launch.data_parallel")
    LAUNCH_ARRAY_CONVERSION = _define("launch.array_conversion")
    LAUNCH_DATASET_FORMAT = _define("launch.dataset_format")
    LAUNCH_DEEPSPEED = _define("launch.deepspeed")
    LAUNCH_DTYPE = _define("launch.dtype", "bf16 fp16 fp32 fp8")
    LAUNCH_ENFORCE_EAGER = _define("launch.enforce_eager")
    LAUNCH_FRAMEWORK = _define("launch.framework")
    LAUNCH_FSDP = _define("launch.fsdp")
    LAUNCH_GDN_PREFILL_BACKEND = _define("launch.gdn_prefill_backend")
    LAUNCH_GRAD_ACCUM = _define("launch.grad_accum")
    LAUNCH_LAUNCHER = _define("launch.launcher", "python torchrun accelerate deepspeed")
    LAUNCH_LIGER = _define("launch.liger")
    LAUNCH_MEGATRON = _define("launch.megatron")
    LAUNCH_METHOD = _define(
        "launch.method",
        "grpo rloo async_grpo ppo sft dpo kto orpo cpo bco gkd reward pretrain embedding reranker",
    )
    LAUNCH_MULTI_TURN = _define("launch.multi_turn")
    LAUNCH_NODES = _define("launch.nodes")
    LAUNCH_OFFLOAD_OPTIMIZER = _define("launch.offload_optimizer", "none cpu nvme")
    LAUNCH_OFFLOAD_PARAM = _define("launch.offload_param", "none cpu nvme")
    LAUNCH_OVERLAP_COMM = _define("launch.overlap_comm")
    LAUNCH_PACKING = _define("launch.packing")
    LAUNCH_PADDING_FREE = _define("launch.padding_free")
    LAUNCH_PEFT = _define("launch.peft")
    LAUNCH_PIPELINE_PARALLEL = _define("launch.pipeline_parallel")
    LAUNCH_PREFIX_CACHING = _define("launch.prefix_caching")
    LAUNCH_PROCESSES = _define("launch.processes")
    LAUNCH_PROCESSES_PER_NODE = _define("launch.processes_per_node")
    LAUNCH_QUANTIZED = _define("launch.quantized")
    LAUNCH_RESUME = _define("launch.resume")
    LAUNCH_ROLE = _define("launch.role", "trainer server infer")
    LAUNCH_SEQUENCE_PARALLEL = _define("launch.sequence_parallel")
    LAUNCH_SLEEP_LEVEL = _define("launch.sleep_level")
    LAUNCH_TEMPERATURE = _define("launch.temperature")
    LAUNCH_TENSOR_PARALLEL = _define("launch.tensor_parallel")
    LAUNCH_USE_VLLM = _define("launch.use_vllm")
    LAUNCH_VLLM_LORA = _define("launch.vllm_lora")
    LAUNCH_VLLM_MODE = _define("launch.vllm_mode", "server colocate inprocess")
    LAUNCH_ZERO = _define("launch.zero")


class Namespace(str):
    """The part of a key before the first dot. Call it to make a key: `ENV("NCCL_PROTO")`."""

    def __call__(self, name: str) -> str:
        return f"{self}.{name}"

    def holds(self, key: str) -> bool:
        return namespace_of(key) == self


# In these namespaces, any name is a key.
ENV, FLAG, ARGUMENT, DEEPSPEED, MODEL, IMPORTS = _OPEN = tuple(
    map(Namespace, ("env", "flag", "arg", "ds", "model", "imports"))
)
GPU, DRIVER, HOST, LAUNCH = map(Namespace, ("gpu", "driver", "host", "launch"))
# Each is a package's name and a field of its Build.
BUILD_KEYS = (Key.TORCH_CUDA, Key.TORCH_CXX11_ABI, Key.VLLM_CUDA, Key.NCCL_CUDA)
# Each says whether the stack's release of a package supports the model.
SUPPORT_KEYS = {
    Key.MODEL_IN_TRANSFORMERS: "transformers",
    Key.MODEL_IN_VLLM: "vllm",
    Key.MODEL_CONFIG_IN_VLLM: "vllm",
    Key.MODEL_IN_SGLANG: "sglang",
    Key.MODEL_CONFIG_IN_SGLANG: "sglang",
    Key.MODEL_IN_SWIFT: "ms-swift",
    Key.MODEL_IN_LIGER: "liger-kernel",
}


def is_defined(key: str) -> bool:
    return key in _CHOICES


def namespace_of(key: str) -> str:
    return key.partition(".")[0]


def subject_of(key: str) -> str | None:
    """What a finding blames when its rule tests this fact."""
    namespace = namespace_of(key)
    if namespace in (ENV, FLAG, DEEPSPEED):
        return str(LAUNCH)
    return None if namespace in (Key.PYTHON, MODEL, IMPORTS) else namespace


def validate(key: str, operator: str, operand: str, frameworks: Collection[str]) -> None:
    """Raises ValueError if a rule tests an unknown key, or a value that the key never has."""
    if key not in _CHOICES and namespace_of(key) not in _OPEN:
        raise ValueError(f"there is no fact named {key}")
    choices = [*frameworks, "ray"] if key == Key.LAUNCH_FRAMEWORK and frameworks else _CHOICES.get(key)
    if choices and operator in ("==", "!=", "in") and not set(operand.split(",")) <= set(choices):
        raise ValueError(f"{key} is one of: {' '.join(choices)}")
