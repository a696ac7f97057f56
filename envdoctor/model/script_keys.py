"""The names of a job's facts that only the launch checks read. Rules cannot test these."""

from envdoctor.model.keys import LAUNCH, Namespace

UNEXPORTED = Namespace("unexported")  # variables that the script sets and does not pass on


class ScriptKey:
    ACCELERATE_DEEPSPEED_FILE = "script.accelerate_deepspeed_file"
    ACCELERATE_FIELDS = "script.accelerate_fields"  # those of its config that a DeepSpeed config file forbids
    BACKGROUND = "script.background"
    BATCH_SIZE = "script.batch_size"
    BRANCH = "script.branch"  # "condition:arm" for each condition around the command
    BREAK = "script.break"  # why the command ends too early
    CALL = "script.call"  # the job is a call in a Python file
    CONFIG_REPLACED = "script.config_replaced"  # an imported package builds the config, and may correct it
    CHANGED_LATER = "script.changed_later"  # the Python file changes the config after making it
    COMMAND = "script.command"  # its origin is the line of the script that starts the job
    EVERY_GPU = "script.every_gpu"  # one process starts for each visible GPU
    FROM_CODE = "script.from_code"  # the flags whose values come from another place than their names
    GENERATIONS = "script.generations"
    GPUS = "script.gpus"
    GROUPS_EACH_STEP = "script.groups_each_step"
    IMPLIED = "script.implied"  # no command starts it: it stands for code that trains or loads a model
    LEFT_OFF = "script.left_off"  # the open settings that no option of the command seems to turn on
    LENIENT = "script.lenient"  # an unknown option may be skipped
    LOST = "script.lost"  # the options after the break
    MASTER_ADDR = "script.master_addr"
    MASTER_PORT = "script.master_port"
    MIXED_PRECISION = "script.mixed_precision"  # as accelerate is given it
    NODE_RANK = "script.node_rank"
    PRESET = "script.preset"  # the DeepSpeed config is one that the framework ships
    PROGRAM = "script.program"
    RAY_STARTED = "script.ray_started"
    REMOTE = "script.remote"  # it may run on other nodes, or many times
    SLURM_NODES = "script.slurm_nodes"
    SRUN = "script.srun"  # srun starts it on every node of the allocation
    TRAINER = "script.trainer"  # its code calls a Trainer


def expand_key(name: str) -> str:
    """In the matrix's launch tables, a name without a dot is a launch setting."""
    return name if "." in name else LAUNCH(name)
