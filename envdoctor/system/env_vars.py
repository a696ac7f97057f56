"""The env.* facts: the process's variables, and below them NCCL's configuration files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from envdoctor.model.facts import UNKNOWN, Fact, Location
from envdoctor.model.keys import ENV
from envdoctor.redaction import HIDDEN, is_secret_name, redact
from envdoctor.system.files import read_optional

# The variables whose values may be shown. Of any other, only that it is set, or switched on or off.
_FAMILIES = (
    "NCCL_", "TORCH_", "PYTORCH_", "CUDA_", "GLOO_", "VLLM_", "TRITON_", "FLASHINFER_", "FLASH_ATTENTION_",
    "DS_", "ACCELERATE_", "NVTE_", "NVSHMEM_", "UCX_", "FI_", "SGLANG_", "RAY_EXPERIMENTAL_",
    "RAY_CGRAPH_", "XFORMERS_", "BNB_", "UNSLOTH_", "INFONCE_", "TLLM_",
)  # fmt: skip
_SINGLES = (
    "LD_LIBRARY_PATH", "LD_PRELOAD", "NVIDIA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_THREADING_LAYER", "MAX_JOBS",
    "NPROC_PER_NODE", "NNODES", "NODE_RANK", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "DISABLE_VERSION_CHECK", "MODELSCOPE_CACHE", "USE_HF", "USE_MODELSCOPE_HUB", "HF_HUB_OFFLINE",
    "HF_HUB_DISABLE_XET", "HF_HUB_ENABLE_HF_TRANSFER", "FPS", "USE_OPENCOMPASS_EVALUATOR",
    "FORCE_QWENVL_VIDEO_READER", "USE_OPENMIND_HUB", "RAY_enable_open_telemetry", "USE_HUB_KERNELS", "WANDB_DISABLED",
    "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "DISABLE_MLFLOW_INTEGRATION", "SWIFT_PATCH_CONV3D", "USE_V1",
)  # fmt: skip
_ADDRESSES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "ray_address", "prometheus_multiproc_dir")
_SWITCH_STATES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")
_MAYBE_SECRET = r"[A-Za-z0-9]{24}|[{\"']"  # an opaque token, or JSON, which may hold anything


def is_shared(name: str) -> bool:
    """Whether a snapshot lists it. That such an address or path is set matters, though it stays hidden."""
    return is_allowed(name) or name.lower() in _ADDRESSES


def is_allowed(name: str) -> bool:
    return (name in _SINGLES or name.startswith(_FAMILIES)) and not is_secret_name(name)


def shown_value(name: str, value: str) -> str:
    if value.lower() in _SWITCH_STATES:
        return value
    if not is_allowed(name):
        return UNKNOWN
    value = redact(value) if not value.isdigit() else value
    return UNKNOWN if value == HIDDEN or re.search(_MAYBE_SECRET, value) else value


def read_variables(environ: Mapping[str, str], root: str = "") -> dict[str, Fact]:
    process = Location("<environment>")
    values = {name: Fact(shown_value(name, value), process) for name, value in environ.items()}
    user_file = environ.get("NCCL_CONF_FILE") or os.path.join(environ.get("HOME", "/"), ".nccl.conf")
    for path in (user_file, f"{root}/etc/nccl.conf"):
        # As NCCL reads them: nothing is trimmed or unquoted, and the first setting wins.
        for number, line in enumerate(read_optional(path).splitlines(), 1):
            name, equals, value = line.partition("=")
            if equals and name.isidentifier():
                values.setdefault(name, Fact(shown_value(name, value), Location(path, number)))
    return {ENV(name): values[name] for name in sorted(values)}
