"""Finds the architecture and the files of a job's model, without any download."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from envdoctor.errors import InputError
from envdoctor.inputs.models import find_in_cache
from envdoctor.inputs.text import read_text
from envdoctor.knowledge.loader import load_matrix
from envdoctor.knowledge.models import load_model_tables
from envdoctor.model.facts import Job
from envdoctor.model.keys import Key
from envdoctor.rules.launch.jobs import get_value

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def find_folder(job: Job, file: str) -> str:
    """The model's folder, if it is on this machine and has this file."""
    name = str(get_value(job, Key.MODEL) or "")
    folders = [name, os.path.join(os.path.dirname(job.origin.path), name)] if name else []
    folders += [os.path.dirname(cached)] if (cached := find_in_cache(name)) else []
    return next((os.path.abspath(each) for each in folders if os.path.isfile(os.path.join(each, file))), "")


def _read_model_file(job: Job, file: str) -> dict[str, Any]:
    with contextlib.suppress(InputError, ValueError):
        folder = find_folder(job, file)
        if folder and isinstance(content := json.loads(read_text(os.path.join(folder, file))), dict):
            return content
    return {}


def find_ends(job: Job) -> list[int]:
    """The ids of the tokens at which the model stops."""
    given = _read_model_file(job, "generation_config.json").get("eos_token_id")
    return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, int)]


def find_sampling(job: Job) -> dict[str, float]:
    """The model's own sampling settings, which must not replace those of the job."""
    given = _read_model_file(job, "generation_config.json")
    return {name: given[name] for name in _SAMPLING if isinstance(given.get(name), int | float)}


def find_model(job: Job, table: dict[str, Any]) -> dict[str, Any] | None:
    """Its config.json. If that is not on this machine, a config with only the type that its name shows."""
    name, config = str(get_value(job, Key.MODEL) or ""), _read_model_file(job, "config.json")
    if isinstance(config.get("model_type"), str):
        return config
    named = load_model_tables(load_matrix().section).identify(name)
    if model_type := get_value(job, Key.MODEL_TYPE) or (named and named.types.partition(" ")[0]):
        return {"model_type": model_type, **table["configs"].get(model_type, {})}
    return None
