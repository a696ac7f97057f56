import pytest

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
LAUNCHER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
STEPS = "".join(f"{{'loss': 0.5, 'step': {step}}}\n" for step in range(30))
COLLECTIVE = "torch/distributed/distributed_c10d.py"


def watchdog(rank, op="ALLREDUCE", size=8):
    return (
        f"[rank{rank}]:[E710 10:05:00.000000000 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective"
        f" operation timeout: WorkNCCL(SeqNum=91, OpType={op}, NumelIn={size}, NumelOut={size},"
        " Timeout(ms)=600000) ran for 600021 milliseconds before timing out.\n"
    )


def enqueued(rank, count):
    return (
        f"[rank{rank}]:[E710 10:05:01.000000000 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {rank}]"
        f" Received a dump signal. Last enqueued NCCL work: {count}, last completed NCCL work: 90.\n"
    )


def test_the_cause_outranks_echoes_that_are_printed_before_and_after_it(triage, traceback):
    log = (
        watchdog(0)
        + traceback(OOM, "torch/nn/functional.py:softmax", prefix="[rank3]: ")
        + watchdog(1)
        + LAUNCHER
    )
    first = triage(log).findings[0]
    assert (first.rule, first.severity) == ("gpu-out-of-memory", "error")
    assert first.cause.startswith("Rank 3 failed first. The errors of ranks 0-1 only followed.")


def test_running_out_of_memory_is_not_blamed_on_versions_that_can_also_time_out(triage, traceback):
    log = traceback(OOM, prefix="[rank3]: ") + watchdog(0)
    findings = triage(log, gpu="H100:8", torch="2.7.0").findings
    assert [f.rule for f in findings if any(place.path == "job.log" for place in f.locations)] == [
        "gpu-out-of-memory"
    ]
    assert findings[0].subjects == ("gpu", "launch") and not findings[0].pins


@pytest.mark.parametrize(
    "error",
    [
        "KeyError: 'answer'",
        "AttributeError: 'NoneType' object has no attribute 'start'",
        "TypeError: reward() got an unexpected keyword argument 'completion_ids'",
        "AttributeError: module 'torch' has no attribute 'tensorr'",
    ],
)
def test_a_bug_in_the_users_code_is_not_blamed_on_versions(triage, traceback, error):
    log = traceback(error, "trl/trainer/grpo_trainer.py:_calculate_rewards", "/job/rewards.py:reward")
    first = triage(log, vllm="0.26.0", trl="1.0.0").findings[0]
    assert (first.rule, first.subjects, first.pins) == ("error-in-own-code", (), ())
    assert "rewards.py:12" in first.message


def test_interleaved_tracebacks_are_told_apart(triage, traceback):
    own = traceback("KeyError: 'x'", "/job/data.py:collate", prefix="[rank1]: ").splitlines()
    echo = traceback("RuntimeError: Connection closed by peer", f"{COLLECTIVE}:barrier", prefix="[rank0]: ")
    log = "".join(f"{a}\n{b}\n" for a, b in zip(echo.splitlines(), own, strict=True))
    assert (
        triage(log).findings[0].message
        == "Rank 1 failed first in your own code, at data.py:11: KeyError: 'x'"
    )


@pytest.mark.parametrize(
    ("prefix", "speaker"),
    [
        ("[default2]:", "Rank 2"),
        ("node7: [rank2]: ", "Rank 2"),
        (" 2: ", "Task 2"),
        ("[1,2]<stderr>:", "Rank 2"),
        ("2025-03-01T10:00:00.123Z [rank2]: ", "Rank 2"),
        ("job.17 [stderr] [rank2]: ", "Rank 2"),
        ("[2025-03-01 10:00:00 TP2] ", "Rank 2"),
        ("\x1b[36m(WorkerDict pid=71, ip=10.0.0.2)\x1b[0m ", "WorkerDict pid=71"),
        ("(Worker_TP2 pid=71) ERROR 03-01 10:00:00 [multiproc_executor.py:597] ", "Worker_TP2 pid=71"),
    ],
)
def test_prefixes(triage, traceback, prefix, speaker):
    first = triage(traceback("ValueError: odd", "peft/model.py:load", prefix=prefix)).findings[0]
    assert (first.message, first.subjects) == (f"{speaker} failed first: ValueError: odd", ("peft",))


@pytest.mark.parametrize(
    ("link", "blamed"),
    [
        ("The above exception was the direct cause of the following exception:", "OSError: first"),
        ("During handling of the above exception, another exception occurred:", "ValueError: second"),
    ],
)
def test_chained_exceptions(triage, traceback, link, blamed):
    log = (
        traceback("OSError: first", "peft/a.py:f")
        + f"\n{link}\n\n"
        + traceback("ValueError: second", "peft/b.py:g")
    )
    assert triage(log).findings[0].message.endswith(blamed)


def test_the_error_inside_a_ray_task_outranks_its_wrapper(triage, traceback):
    log = traceback(
        "ray.exceptions.RayTaskError(KeyError): ray::main_task() (pid=7)", "ray/_private/worker.py:get"
    )
    log += "  File \"/job/rewards.py\", line 4, in score\n    row['gold']\nKeyError: 'gold'\n"
    assert triage(log).findings[0].message.endswith("at rewards.py:4: KeyError: 'gold'")


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (watchdog(0) + watchdog(1) + watchdog(3), "Rank 2 never joined"),
        (watchdog(0) + enqueued(0, 91) + enqueued(1, 90), "Rank 1 stopped after collective 90"),
        (watchdog(0) + watchdog(1, "BROADCAST") + watchdog(2), "Rank 1 called BROADCAST of 8 elements"),
        (watchdog(0) + watchdog(1) + watchdog(2, size=9), "Rank 2 called ALLREDUCE of 9 elements"),
        (
            "RuntimeError: [Rank 0]: Ranks 3 failed to pass monitoredBarrier in 1000 ms\n",
            "Rank 3 never reached",
        ),
    ],
)
def test_the_rank_that_a_collective_waited_for(triage, log, message):
    first = triage(log).findings[0]
    assert (first.rule, first.effect) == ("odd-rank-out", "hang") and first.message.startswith(message)


@pytest.mark.parametrize(
    "log",
    [
        watchdog(1),
        watchdog(0) + watchdog(1),
        watchdog(8) + watchdog(9) + watchdog(10),
        watchdog(0) + watchdog(1) + enqueued(0, 91) + enqueued(1, 97),
    ],
)
def test_no_rank_is_accused_without_evidence(triage, log):
    first = triage(log).findings[0]
    assert first.rule == "peer-timeout" and "not established" in first.cause and first.look_at


def test_after_a_hang_with_no_cause_a_rare_hang_of_those_versions_is_a_lead(triage):
    def severity(log):
        findings = triage(log, vllm="0.25.1").findings
        return next(f.severity for f in findings if f.rule == "flashinfer-gdn-prefill-sm90")

    assert (severity(watchdog(0)), severity(OOM), severity(STEPS)) == ("warning", "note", "note")


def test_a_kill_outranks_the_peers_that_lost_it(triage):
    log = "[rank0]: RuntimeError: Connection reset by peer\n"
    log += "E0710 10:05:00.000000 7 torch/api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 9) of binary: python\n"
    first = triage(log + LAUNCHER).findings[0]
    assert (first.rule, first.message) == ("killed", "Local rank 1 was ended by SIGKILL")


def test_healthy_runs_draw_no_error(triage, traceback):
    caught = (
        'Traceback (most recent call last):\n  File "/job/r.py", line 3, in score\nValueError: no answer\n'
    )
    log = "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions.\n" + caught + STEPS
    log += traceback("ModuleNotFoundError: No module named 'sympy'") + STEPS + caught
    log += "Exception ignored in: <function Pool.__del__ at 0x7f>\n" + traceback(
        "OSError: Bad file descriptor"
    )
    report = triage(log)
    assert not report.fails("warning")
    assert report.unchecked[0].what == "the cause"


@pytest.mark.parametrize(
    "before", ["vllm/connections.py:8: RuntimeWarning: Failed to read commit hash:\n", ""]
)
def test_an_error_that_was_only_printed_does_not_outrank_a_traceback(triage, traceback, before):
    log = f"{before}No module named 'vllm._version'\n" + traceback(
        "KeyError: 'gold'", "/job/rewards.py:score"
    )
    assert triage(log).findings[0].rule == "error-in-own-code"


def test_a_server_that_is_stopped_draws_no_error(triage, traceback):
    report = triage(STEPS + traceback("KeyboardInterrupt", "uvicorn/server.py:run"))
    assert [(f.rule, f.severity) for f in report.findings] == [("stopped-from-outside", "warning")]


@pytest.mark.parametrize(
    ("before", "after", "rule"),
    [
        (
            'INFO: 10.0.0.2:4 - "POST /init_communicator/ HTTP/1.1" 200 OK\n',
            "",
            "rollout-server-cross-node-blocked",
        ),
        ("", 'INFO: 10.0.0.2:4 - "GET /health/ HTTP/1.1" 200 OK\n', "ends-in-nccl-setup"),
        ("", "KeyboardInterrupt\n", "ends-in-nccl-setup"),
        ("", STEPS, None),
    ],
)
def test_a_log_that_ends_in_nccl_setup(triage, before, after, rule):
    report = triage(f"{before}INFO 09-22 10:00:00 [pynccl.py:70] vLLM is using nccl==2.26.2\n{after}")
    assert next((f.rule for f in report.findings if f.severity == "warning"), None) == rule
    assert not report.fails() and "nccl 2.26.2" in report.checked[1]


def test_a_rank_that_had_enqueued_the_collective_is_not_called_absent(triage):
    log = "".join(watchdog(rank) + enqueued(rank, 91) for rank in (0, 1, 3)) + enqueued(2, 91)
    assert triage(log).findings[0].rule == "peer-timeout"


def test_two_ranks_that_disagree_are_both_named(triage):
    first = triage(watchdog(0) + watchdog(1, size=9)).findings[0]
    assert first.message.endswith("where rank 0 called ALLREDUCE of 8 elements")
    assert "either side" in first.cause


@pytest.mark.parametrize(
    "log",
    [
        watchdog(0, "SEND") + watchdog(1, "RECV"),
        watchdog(0) + watchdog(1) + watchdog(2, size=9).replace("[Rank 2]", "[Rank 0]"),
    ],
    ids=["a send and its receive", "two groups"],
)
def test_calls_that_may_differ_name_no_rank(triage, log):
    assert triage(log).findings[0].rule == "peer-timeout"


def test_a_rank_missing_from_a_copy_of_the_default_group(triage):
    log = "".join(watchdog(rank).replace("[Rank", "[PG ID 1 PG GUID 1 Rank") for rank in (0, 1, 3))
    assert triage(log).findings[0].message.startswith("Rank 2 never joined")


@pytest.mark.parametrize(
    ("words", "rule"),
    [
        (
            "Process group watchdog thread terminated with exception: CUDA error: oops",
            "unexplained-cuda-error",
        ),
        ("ProcessGroupNCCL's watchdog got stuck for 480 seconds", "nccl-watchdog-stuck"),
    ],
)
def test_a_watchdogs_last_words_explain_the_abort(triage, words, rule):
    log = f"[rank2]:[PG ID 0 Rank 2] {words}\nfailed (exitcode: -6) local_rank: 2 (pid: 9)\n{LAUNCHER}"
    assert [finding.rule for finding in triage(log).findings] == [rule]


def test_timeouts_of_the_new_nccl_backend(triage):
    line = "[E102 10:10:00.1 WorkNCCL.cpp:290] [TC][rank={}][name=0] Operation timed out after 600012 ms\n"
    assert triage("".join(map(line.format, (0, 1, 3)))).findings[0].message.startswith("Rank 2 never joined")


def test_code_that_unsloth_generates_is_not_the_users(triage, traceback):
    (finding,) = triage(
        traceback("KeyError: 'x'", "/job/unsloth_compiled_cache/UnslothGRPOTrainer.py:loss")
    ).findings
    assert (finding.rule, finding.subjects) == ("unexplained-failure", ("unsloth",))


@pytest.mark.parametrize(
    ("key", "rules"),
    [("model.layers.{0, 1}.mlp.up_proj.weight", ["weights-not-loaded"]), ("score.weight", [])],
)
def test_missing_weights_are_reported_unless_they_are_a_new_head(triage, key, rules):
    table = f"Qwen2 LOAD REPORT from: m\nlm_head.weight | UNEXPECTED |\n{key} | \x1b[31mMISSING\x1b[0m |\n"
    report = triage(table + "{'loss': 1.0}\n" * 9)
    assert [one.rule for one in report.findings if one.severity != "note"] == rules


@pytest.mark.parametrize(
    ("transformers", "subjects"), [("4.57.1", ("trl", "transformers")), ("4.52.4", ("trl",))]
)
def test_an_unknown_error_names_the_packages_that_are_newer_than_the_framework(
    triage, traceback, transformers, subjects
):
    log = traceback("IndexError: too many indices", "trl/trainer/sft_trainer.py:compute_loss")
    finding = triage(log, trl="0.18.2", transformers=transformers).findings[0]
    assert (finding.rule, finding.subjects) == ("unexplained-failure", subjects)
    assert any("transformers==4.52.4" in step for step in finding.look_at) == ("transformers" in subjects)


def test_an_unknown_error_without_a_traceback_names_the_framework(triage):
    assert triage("IndexError: too many indices\n", trl="0.18.2").findings[0].subjects == ("trl",)


@pytest.mark.parametrize(
    ("line", "want"),
    [
        ("Map (num_proc=8):   0%|          | 0/900 [00:00<?, ? examples/s]", ["ends-in-dataset-map"]),
        ("Map (num_proc=1):   0%|          | 0/900 [00:00<?, ? examples/s]", []),
        ("Map (num_proc=8): 100%|##########| 900/900 [00:02<00:00, 450 examples/s]", []),
        (
            "[INFO|trainer.py:3993] >> Saving model checkpoint to out/checkpoint-50",
            ["ends-in-checkpoint-save"],
        ),
        (
            "[INFO] [Rank 0] [Torch] Checkpoint global_step50 is about to be saved!",
            ["ends-in-checkpoint-save"],
        ),
        ("[INFO|modeling_utils.py:3725] >> Model weights saved in out/model.safetensors", []),
    ],
)
def test_a_log_that_ends_in_data_preparation_or_saving(triage, line, want):
    assert [one.rule for one in triage(f"{line}\n").findings] == want
