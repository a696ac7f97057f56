"""torchrun, accelerate, deepspeed and the wrappers around them: how many processes start, and where."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from envdoctor.inputs.launch.arguments import parse_launcher_arguments, parse_program_arguments
from envdoctor.inputs.launch.job_builder import JobBuilder, Setting, read_config
from envdoctor.inputs.launch.sharding import SHARDING, apply_accelerate_sharding
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.state import SOME_TEXT, Word
from envdoctor.inputs.shell.walk import ShellCall
from envdoctor.inputs.shell.wrappers import PYTHON, Wrapper
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import UNKNOWN, Fact
from envdoctor.model.keys import ARGUMENT, Key
from envdoctor.model.script_keys import ScriptKey

_SWITCHES = {
    "m", "module", "no_python", "run_path", "standalone", "use_env", "multi_gpu", "cpu", "q", "quiet", "debug",
    "use_deepspeed", "use_fsdp", "use_megatron_lm", "use_parallelism_config", "same_network", "no_local_rank",
    "enable_cpu_affinity", "no_ssh", "no_ssh_check", "force_multi", "bind_cores_to_rank", "save_pid",
    "downcast_bf16", "dynamo_use_dynamic", "dynamo_use_fullgraph", "dynamo_use_regional_compilation",
}  # fmt: skip
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)i?b?", re.IGNORECASE)
_SELECTS_NODES = re.compile(r"-[Nnwxr]|--(nodes|nodelist|ntasks(?!-per)|exclude|relative|het-group|jobid=\d)")
USUAL_GPUS = 8  # more processes than this may be meant for several nodes
NODE_VARIABLES = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


def strip_launcher(words: Sequence[Word], job: JobBuilder, files: ScriptFiles) -> Sequence[Word]:
    """The program's words, starting with its command, module or file."""
    name, rest = words[0].name, list(words[1:])
    runs_python = rest and words[0].blank and (rest[0].text == "-m" or rest[0].text.endswith(".py"))
    if PYTHON.fullmatch(name) or runs_python:
        own, rest = parse_launcher_arguments(
            rest, files.path, {"m", "u", "um", "O", "OO", "B", "s", "E", "I"}
        )
        if "c" in own.options:
            return []
        name = _MODULES.get(rest[0].text, "python") if rest else "python"
        if name == "python":
            job.put(Key.LAUNCH_LAUNCHER, name)
            return rest
        rest = rest[1:]
    elif name == "accelerate" and rest and rest[0].text == "launch":
        rest = rest[1:]
    elif name not in ("torchrun", "deepspeed"):
        return words
    (options, _, whole), rest = parse_launcher_arguments(rest, files.path, _SWITCHES)
    job.put(Key.LAUNCH_LAUNCHER, name)
    if name == "torchrun":
        apply_torchrun(options, whole, job)
    elif name == "accelerate":
        apply_accelerate(options, whole, job, files)
    else:
        _apply_deepspeed(options, whole, job)
    return rest


def apply_node_variables(job: JobBuilder) -> None:
    """For a command that starts torchrun itself, and reads its options from variables."""
    options = {name.lower(): job.variables[name] for name in NODE_VARIABLES if name in job.variables}
    if "nproc_per_node" in options or "nnodes" in options:
        job.put(Key.LAUNCH_LAUNCHER, "torchrun")
        _put_layout(options, job)
        if "nnodes" not in options and not job.get(ScriptKey.REMOTE):
            job.put(Key.LAUNCH_NODES, 1)


def _put_layout(options: Mapping[str, Setting], job: JobBuilder) -> None:
    job.put_count(Key.LAUNCH_PROCESSES_PER_NODE, options.get("nproc_per_node"))
    job.put_count(Key.LAUNCH_NODES, options.get("nnodes"))
    job.put_count(ScriptKey.NODE_RANK, options.get("node_rank"))
    job.put_count(ScriptKey.MASTER_PORT, options.get("master_port"))
    if address := options.get("master_addr"):
        job.values[ScriptKey.MASTER_ADDR] = address.fact


def apply_torchrun(options: dict[str, Setting], whole: bool, job: JobBuilder) -> None:
    if "nproc" in options:  # argparse accepts the abbreviation
        options["nproc_per_node"] = options["nproc"]
    if "nnode" in options:
        options["nnodes"] = options["nnode"]
    if any(name.startswith("rdzv") for name in options):
        options.pop("node_rank", None)  # the rendezvous may hand out the ranks
    if whole:
        job.put(Key.LAUNCH_NODES, 1)
        job.put(Key.LAUNCH_PROCESSES_PER_NODE, 1)
    _put_layout(options, job)
    if "nproc_per_node" in options and options["nproc_per_node"].text in ("gpu", "auto"):
        del job.values[Key.LAUNCH_PROCESSES_PER_NODE]
        job.put(ScriptKey.EVERY_GPU, True)


def _apply_deepspeed(options: dict[str, Setting], whole: bool, job: JobBuilder) -> None:
    renamed = {"num_gpus": "nproc_per_node", "num_accelerators": "nproc_per_node", "num_nodes": "nnodes"}
    if whole and not options.keys() & {"hostfile", "H"}:
        job.put(Key.LAUNCH_NODES, 1)
        job.put(ScriptKey.EVERY_GPU, not options.keys() & {"include", "i", "exclude", "e"})
    _put_layout({renamed.get(name, name): setting for name, setting in options.items()}, job)
    if options.keys() & {"include", "i", "exclude", "e", *renamed}:
        job.variables.pop("CUDA_VISIBLE_DEVICES", None)  # the launcher then ignores it
    included = options.get("include") or options.get("i")
    if included and re.fullmatch(r"[\w.-]+:\d+(,\d+)*", included.text):
        job.variables["CUDA_VISIBLE_DEVICES"] = included._replace(text=included.text.partition(":")[2])
        job.put(ScriptKey.EVERY_GPU, True)


def apply_accelerate(given: Mapping[str, Setting], whole: bool, job: JobBuilder, files: ScriptFiles) -> None:
    found = read_config(given["config_file"], files) if "config_file" in given else {}
    options = {**{name.rpartition(".")[2]: setting for name, setting in found.items()}, **given}
    apply_accelerate_sharding(options, job, files)
    _note_config_keys(found, job)
    if not (whole and (found or given.keys() & {"multi_gpu", "use_deepspeed", "use_fsdp"})):
        job.leave_unknown(*SHARDING)  # a saved default config may turn them on
    if (precision := options.get("mixed_precision")) and precision.text in ("bf16", "fp16", "fp8"):
        job.values[Key.LAUNCH_DTYPE] = job.values[ScriptKey.MIXED_PRECISION] = precision.fact
    if job.get(Key.LAUNCH_DEEPSPEED):
        _note_deepspeed_fields(found, given, job)
    if (ids := options.get("gpu_ids")) and ids.text != "all":
        job.variables["CUDA_VISIBLE_DEVICES"] = ids
    _apply_machines(options, given, whole, bool(found), job)


def _note_config_keys(found: Mapping[str, Setting], job: JobBuilder) -> None:
    """The keys of accelerate's config that some or all of its releases refuse."""
    if (place := found.get("compute_environment")) and place.text != "LOCAL_MACHINE":
        return  # SageMaker's config has other keys.
    table = load_matrix().section("launch")["checks"]["accelerate_config"]
    for name, setting in found.items():
        if "." not in name and name not in table["always"]:
            key = ARGUMENT(f"accelerate_config.{name if name in table['sometimes'] else 'unknown'}")
            job.values.setdefault(key, Fact(True, setting.origin))


def _note_deepspeed_fields(
    found: Mapping[str, Setting], given: Mapping[str, Setting], job: JobBuilder
) -> None:
    """`found` holds the config file's fields. A flag replaces its mixed_precision, and none of the others."""
    if file := given.get("deepspeed_config_file") or found.get("deepspeed_config.deepspeed_config_file"):
        job.put(ScriptKey.ACCELERATE_DEEPSPEED_FILE, True, file)
    refused = load_matrix().section("launch")["checks"]["refused_beside_deepspeed_file"]
    if names := [name for name in refused if name in found and name not in given]:
        job.put(
            ScriptKey.ACCELERATE_FIELDS, " ".join(name.rpartition(".")[2] for name in names), found[names[0]]
        )


def _apply_machines(
    options: Mapping[str, Setting], given: Mapping[str, Setting], whole: bool, found: bool, job: JobBuilder
) -> None:
    """`options` holds the `given` ones, and those of the config file if it was `found`."""
    renamed = {
        "num_machines": "nnodes",
        "machine_rank": "node_rank",
        "main_process_ip": "master_addr",
        "main_process_port": "master_port",
    }
    if whole:
        job.put(Key.LAUNCH_NODES, 1 if found or "config_file" not in given else UNKNOWN)
    _put_layout({new: options[old] for old, new in renamed.items() if old in options and whole}, job)
    launches_others = "deepspeed_hostfile" in options
    if launches_others or ("rdzv_backend" in options and options["rdzv_backend"].text != "static"):
        job.values.pop(ScriptKey.NODE_RANK, None)
    total = options.get("num_processes") if whole or "num_processes" in given else None
    job.put_count(Key.LAUNCH_PROCESSES, total)
    processes, nodes = job.count(Key.LAUNCH_PROCESSES), job.count(Key.LAUNCH_NODES)
    if processes and processes > USUAL_GPUS and not found and "num_machines" not in given:
        job.put(Key.LAUNCH_NODES, UNKNOWN)  # a saved default config may name more
    elif processes and nodes:
        job.put(Key.LAUNCH_PROCESSES_PER_NODE, processes // nodes, total)


def apply_wrappers(call: ShellCall, job: JobBuilder, files: ScriptFiles) -> None:
    for wrapper in call.wrappers:
        if wrapper.kind in ("remote", "ray"):
            job.put(ScriptKey.REMOTE, True)
        if wrapper.name == "srun" and not any(w.blank or _SELECTS_NODES.match(w.text) for w in wrapper.words):
            job.put(ScriptKey.SRUN, True)
        elif wrapper.kind == "ray":
            _apply_ray_job(wrapper, call, job, files)
        elif wrapper.kind == "container":
            _apply_container(wrapper.words, job, files.path)


def _apply_container(words: Sequence[Word], job: JobBuilder, path: str) -> None:
    job.put(Key.HOST_CONTAINER, True)
    options, _, whole = parse_program_arguments(words, path)
    if "ipc" in options or any("/dev/shm" in word.text for word in words):
        return
    if setting := options.get("shm_size"):
        setting = setting._replace(text=setting.text.partition(" ")[0] or SOME_TEXT)
        if size := _SIZE.fullmatch(setting.text):
            scale = 1024 ** (" kmgt".index(size[2].lower() or " ") - 2)
            job.put(Key.HOST_SHM_MIB, int(float(size[1]) * scale), setting)
    elif whole and not any(word.blank for word in words[:-1]):
        job.put(Key.HOST_SHM_MIB, 64)


def _apply_ray_job(wrapper: Wrapper, call: ShellCall, job: JobBuilder, files: ScriptFiles) -> None:
    """A submitted job gets the variables of the cluster and of its runtime environment, not the shell's."""
    set_later = {name for name, word in call.environment.items() if wrapper.environment.get(name) != word}
    if not job.get(ScriptKey.RAY_STARTED):
        job.variables = {name: setting for name, setting in job.variables.items() if name in set_later}
    options = parse_program_arguments([w for w in wrapper.words if w.text != "--"], files.path).options
    runtime = options.get("runtime_env_json") or options.get("runtime_env")
    for key, setting in read_config(runtime, files).items() if runtime else ():
        section, _, name = key.partition(".")
        if section == "env_vars" and name and name not in set_later:
            job.variables[name] = setting._replace(label=f"{name}=")
