"""DeepSpeed and FSDP, as a config file, a preset or accelerate's options set them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from envdoctor.inputs.launch.job_builder import JobBuilder, Setting, read_config
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.model.facts import UNKNOWN, Fact
from envdoctor.model.keys import ARGUMENT, DEEPSPEED, FLAG, LAUNCH, Key
from envdoctor.model.script_keys import ScriptKey

_ZERO = ("zero", "offload_optimizer", "offload_param", "overlap_comm")
SHARDING = ("deepspeed", *_ZERO, "fsdp")
_PRESET = re.compile(r"zero([0-3])(_offload)?")


def apply_sharding(job: JobBuilder, files: ScriptFiles) -> None:
    """From the program's own flags."""
    if (config := job.flag("deepspeed_config", "deepspeed")) and config.value is not False:
        _apply_deepspeed(config, job, files)
    elif job.framework.launch.deepspeed == "always":
        _turn_on_deepspeed(job, None)
        del job.values[Key.LAUNCH_ZERO], job.values[Key.LAUNCH_OFFLOAD_OPTIMIZER]
        job.put(Key.LAUNCH_OFFLOAD_PARAM, "none")
    if (fsdp := job.flag("fsdp")) and fsdp.value:
        version = job.flag("fsdp_config.fsdp_version", "fsdp_config.version")
        job.put(Key.LAUNCH_FSDP, 2 if fsdp.text == "fsdp2" else version.value if version else UNKNOWN, fsdp)


def apply_accelerate_sharding(options: Mapping[str, Setting], job: JobBuilder, files: ScriptFiles) -> None:
    kind = options.get("distributed_type")
    kinds = {kind.text.lower(): kind} if kind else {}
    if fsdp := options.get("use_fsdp") or kinds.get("fsdp"):
        version = options.get("fsdp_version")
        job.put(Key.LAUNCH_FSDP, version.value if version else 1, version or fsdp)
        job.values.update({FLAG(name): one.fact for name, one in options.items() if name.startswith("fsdp_")})
    for size in ("cp_size", "sp_size", "tp_size"):
        if setting := options.get(f"parallelism_config_{size}"):
            job.values[ARGUMENT(size)] = setting.fact
    if not (deepspeed := options.get("use_deepspeed") or kinds.get("deepspeed")):
        return
    for name in options.keys() & {"deepspeed_moe_layer_cls_names", "zero3_init_flag"}:
        job.values[ARGUMENT(name)] = options[name].fact
    if "deepspeed_config_file" in options:
        _apply_deepspeed(options["deepspeed_config_file"], job, files)
        return
    _turn_on_deepspeed(job, deepspeed)
    stage = options.get("zero_stage") or deepspeed._replace(label="zero_stage: ", text="2")
    keys = {"zero_optimization.stage": stage}
    for part in ("optimizer", "param"):
        if device := options.get(f"offload_{part}_device"):
            keys[f"zero_optimization.offload_{part}.device"] = device
    _put_config(keys, job)


def _turn_on_deepspeed(job: JobBuilder, source: Setting | None) -> None:
    job.put(Key.LAUNCH_DEEPSPEED, True, source)
    job.values.update({LAUNCH(name): Fact(UNKNOWN) for name in _ZERO})


def _apply_deepspeed(setting: Setting, job: JobBuilder, files: ScriptFiles) -> None:
    _turn_on_deepspeed(job, setting)
    prefix = setting.label.strip("-:= ") + "."
    inline = {name[len(prefix) :]: value for name, value in job.flags.items() if name.startswith(prefix)}
    if job.framework.launch.deepspeed == "presets" and (preset := _PRESET.fullmatch(setting.text)):
        stage, offloads = int(preset[1]), bool(preset[2])
        devices = {"optimizer": offloads, "param": offloads and stage == 3}
        for key in (Key.LAUNCH_ZERO, DEEPSPEED("zero_optimization.stage")):
            job.put(key, stage, setting)
        for part, on_cpu in devices.items():
            for key in (LAUNCH(f"offload_{part}"), DEEPSPEED(f"zero_optimization.offload_{part}.device")):
                job.put(key, "cpu" if on_cpu else "none", setting)
        job.put(ScriptKey.PRESET, True, setting)  # its other keys depend on the version
    elif inline:
        _put_config(inline, job)
    elif setting.value is not True and (found := read_config(setting, files)):
        _put_config(found, job)
        job.known_unset.add(DEEPSPEED)


def _put_config(keys: Mapping[str, Setting], job: JobBuilder) -> None:
    job.values.update({DEEPSPEED(name): setting.fact for name, setting in keys.items()})
    stage = keys.get("zero_optimization.stage")
    job.put(Key.LAUNCH_ZERO, 0)
    job.put_count(Key.LAUNCH_ZERO, stage)
    zero = job.count(Key.LAUNCH_ZERO)
    # DeepSpeed overlaps by default in stage 3 only.
    job.put(Key.LAUNCH_OVERLAP_COMM, UNKNOWN if zero is None else zero == 3, stage)
    if overlap := keys.get("zero_optimization.overlap_comm"):
        job.values[Key.LAUNCH_OVERLAP_COMM] = overlap.fact
    for name in ("offload_optimizer", "offload_param"):
        device = keys.get(f"zero_optimization.{name}.device")
        value = device.value if device else "none"
        job.put(LAUNCH(name), value if value in ("none", "cpu", "nvme") else UNKNOWN, device)
