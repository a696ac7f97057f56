"""`pin` from end to end, with the real uv and a made-up index."""

import io
import json
import os
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import tomli
from packaging.pylock import Pylock
from uv import find_uv_bin

from tests.commands.pin.index import pages_of, serving, serving_pages, wheel
from tests.tiny import release, tiny_matrix

COVERED = {
    "trainer": [release("1.0", "engine", "helper", "certifi"), release("3.0", "engine", "helper", "certifi")],
    "engine": [release("1.0", "small"), release("1.1", "small"), release("1.2", "small"), release("3.0")],
    "small": [release("1.0"), release("1.1")],
    "compiled": [release("1.0", "helper", wheels=(), sdist=True)],
}
OUTSIDE = {
    "helper": [release("1.0"), release("9.0")],
    "certifi": [release("1.0"), release("9.0")],
    "picky": [release("1.0", "engine<1.1")],
    "forgotten": [release("1.0")],
    "newcomer": [release("9.0")],
}
RULES = {
    "it-hangs": {
        "title": "It hangs with engine {engine}",
        "when": ["trainer<3", "engine>=1.2"],
        "effect": "hang",
    }
}
TARGET = ("--gpu=H100", "--python-version={}.{}".format(*sys.version_info))


@pytest.fixture
def index(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setattr("envdoctor.config.Config.rules_stamp", lambda _: str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    use_rules(monkeypatch, RULES)
    with serving(
        {name: found for name, found in (COVERED | OUTSIDE).items() if name != "compiled"}
    ) as address:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter2@{address}/simple")
        yield address


def use_rules(monkeypatch, rules):
    matrix = tiny_matrix(COVERED, rules, stack=["trainer", "engine", "compiled"])
    monkeypatch.setattr("envdoctor.config.load_matrix", lambda: matrix)


def lines(text):
    return [line.split("  #")[0] for line in text.splitlines() if not line.startswith("#")]


def test_the_set_is_complete_and_from_the_stack_s_era(envdoctor, index):
    done = envdoctor("pin", "trainer==1.0", *TARGET)
    assert lines(done.out) == ["certifi==9.0", "engine==1.1", "helper==1.0", "small==1.1", "trainer==1.0"]
    assert "engine==1.1  # not 1.2: It hangs with engine 1.2 [it-hangs]" in done.out
    assert "hunter2" not in done.out + done.err


def test_pinning_a_pinned_file_changes_nothing(envdoctor, index):
    envdoctor("pin", "trainer==1.0", *TARGET, "-o", "requirements.txt")
    before = Path("requirements.txt").read_text()
    done = envdoctor("pin", "-r", "requirements.txt", "-o", "requirements.txt", *TARGET)
    assert (done.status, done.out, done.err) == (0, "", "no pin changed\n")
    assert Path("requirements.txt").read_text() == before


def test_a_repair_is_small_and_keeps_the_rest(envdoctor, index):
    kept = [
        "-e ./ours",
        "tool @ git+https://${TOKEN}@example.org/tool.git@v1",
        'mac==1 ; sys_platform == "darwin"',
    ]
    pins = ["trainer==1.0", "engine==1.2", "helper==9.0", "small==1.0", "certifi==1.0", "forgotten==1.0"]
    Path("ours").mkdir()
    Path("requirements.txt").write_text(
        "\n".join([*pins, *kept, "other @ https://me:hunter2@example.org/o.zip"])
    )
    done = envdoctor("pin", "-r", "requirements.txt", *TARGET)
    assert set(lines(done.out)) == {*pins, *kept, "engine==1.1", "other @ https://example.org/o.zip"} - {
        "engine==1.2"
    }
    assert [line.split("  #")[0] for line in done.err.splitlines()[:2]] == ["- engine==1.2", "+ engine==1.1"]
    assert done.err.splitlines()[3:] == ["fixed it-hangs: It hangs with engine 1.2"]


def test_upgrade_takes_the_newest_healthy_stack(envdoctor, index):
    Path("requirements.txt").write_text("trainer==1.0\nengine==1.2\n")
    assert {"trainer==3.0", "engine==3.0"} <= set(
        lines(envdoctor("pin", "-r", "requirements.txt", "--upgrade", *TARGET).out)
    )


def test_a_package_outside_the_matrix_can_bound_the_stack(envdoctor, index):
    assert {"engine==1.0", "picky==1.0"} <= set(lines(envdoctor("pin", "trainer==1.0", "picky", *TARGET).out))


def test_what_a_release_forgot_to_declare_is_added(envdoctor, index, monkeypatch):
    use_rules(monkeypatch, {"forgot": {"when": ["trainer", "not forgotten"]}})
    assert "forgotten==1.0" in lines(envdoctor("pin", "trainer", *TARGET).out)


def test_a_source_release_is_not_built_for_its_metadata(envdoctor, index):
    assert lines(envdoctor("pin", "compiled", *TARGET).out) == ["compiled==1.0", "helper==1.0"]


def test_an_index_without_dates_still_works_and_says_so(envdoctor, index, monkeypatch):
    with serving(COVERED | OUTSIDE, dated=False) as address:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{address}/simple")
        done = envdoctor("pin", "trainer==1.0", *TARGET)
    assert "helper==9.0" in lines(done.out)
    assert "today's" in done.err


def test_pip_s_config_file_is_honoured(envdoctor, index, monkeypatch):
    Path("pip.conf").write_text(f"[global]\nindex-url = {os.environ['PIP_INDEX_URL']}\n")
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    assert "helper==1.0" in lines(envdoctor("pin", "trainer==1.0", *TARGET).out)


@pytest.mark.parametrize(("flags", "file"), [((), "r.txt"), (("--hashes",), "r.txt"), ((), "pylock.toml")])
def test_pip_and_uv_both_accept_the_output(envdoctor, index, flags, file):
    assert envdoctor("pin", "trainer==1.0", *TARGET, *flags, "-o", file).status == 0
    text = Path(file).read_text()
    assert "hunter2" not in text
    assert ("sha256" in text) == (bool(flags) or file == "pylock.toml")
    if file == "pylock.toml":
        assert len(Pylock.from_dict(tomli.loads(text)).packages) == 5
    common = ["install", "--target=site", "-r", file, f"--index-url=http://{index}/simple"]
    subprocess.run([find_uv_bin(), "pip", *common, f"--python={sys.executable}"], check=True)
    assert Path("site/engine-1.1.dist-info").is_dir()
    subprocess.run([sys.executable, "-m", "pip", *common, "--dry-run", "--no-cache-dir"], check=True)


def test_an_unreachable_index_mentions_offline(envdoctor, index, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter2@127.0.0.1:{unused.getsockname()[1]}/simple")
        done = envdoctor("pin", "trainer", *TARGET)
        assert (done.status, done.out) == (2, "")
        assert "--offline" in done.err
        assert "hunter2" not in done.err
        assert lines(envdoctor("pin", "trainer", "--offline", *TARGET).out) == ["engine==3.0", "trainer==3.0"]


def test_a_failed_pin_prints_nothing_and_leaves_the_file(envdoctor, index):
    Path("requirements.txt").write_text("precious\n")
    done = envdoctor("pin", "trainer==1.0", "engine==1.2", *TARGET, "-o", "requirements.txt")
    assert (done.status, done.out, Path("requirements.txt").read_text()) == (1, "", "precious\n")


def test_redirecting_onto_the_input_is_refused(tmp_path):
    with open(tmp_path / "requirements.txt", "w") as emptied:
        command = [sys.executable, "-m", "envdoctor", "pin", "--offline", "-r", "requirements.txt"]
        done = subprocess.run(command, stdout=emptied, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
    assert done.returncode == 2
    assert "envdoctor pin -r requirements.txt -o requirements.txt" in done.stderr


def test_bare_pin_never_reads_requirements_txt(envdoctor, index):
    Path("requirements.txt").write_text("engine\n")
    bare = ("pin", "--offline", *TARGET, "--python", sys.executable)
    assert envdoctor(*bare).status == 2
    Path("requirements.in").write_text("trainer==1.0\n")
    assert lines(envdoctor(*bare).out) == ["engine==1.1", "trainer==1.0"]


def test_remarks_ignores_and_hashes_survive_a_rewrite(envdoctor, index):
    Path("r.txt").write_text(
        "trainer==1.0  # see our wiki\nengine==1.2  # envdoctor: ignore[it-hangs] SFT only\n"
    )
    done = envdoctor("pin", "-r", "r.txt", *TARGET)
    assert "trainer==1.0  # see our wiki\n" in done.out
    assert "engine==1.2  # envdoctor: ignore[it-hangs] SFT only\n" in done.out
    envdoctor("pin", "trainer==1.0", "--hashes", "-o", "r.txt", *TARGET)
    assert envdoctor("pin", "-r", "r.txt", *TARGET).out == Path("r.txt").read_text()


def test_one_package_from_after_the_era_does_not_move_the_rest(envdoctor, index):
    assert {"newcomer==9.0", "helper==1.0"} <= set(
        lines(envdoctor("pin", "trainer==1.0", "newcomer", *TARGET).out)
    )


def test_an_edit_renews_only_the_hashes_of_changed_pins(envdoctor, index):
    own = "trainer==1.0 --hash=sha256:" + "a" * 64 + "  # checked by ops\n"
    Path("r.txt").write_text(own + "engine==1.2 \\\n    --hash=sha256:" + "b" * 64 + "\n    # via trainer\n")
    for _ in range(2):
        done = envdoctor("pin", "-r", "r.txt", "-o", "r.txt", *TARGET)
    text = Path("r.txt").read_text()
    assert text.startswith(own + "engine==1.1 \\\n    --hash=sha256:")
    assert (done.err, "b" * 64 in text, text.count("--hash"), "via" in text) == (
        "no pin changed\n",
        False,
        5,
        True,
    )


def marking_sdist(name, requires=()):
    """A source release that leaves a file named MARK if it is built."""
    members = {
        "pyproject.toml": f'[build-system]\nrequires = {list(requires)}\nbuild-backend = "b"\nbackend-path = ["."]',
        "b.py": f"open({os.path.abspath('MARK')!r}, 'w')",
    }
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for member, text in members.items():
            info = tarfile.TarInfo(f"{name}-1.0/{member}")
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.txt", "-f ./vendor/evil"),
        ("r.txt", "-f vendor/evil/index.html"),
        ("r.txt", "--extra-index-url vendor"),
        ("r.txt", "-f files\n--only-binary :all:\n--no-binary evil"),
        ("uv.toml", 'find-links = ["files"]'),
        ("uv.toml", '[[index]]\nname = "ours"\nurl = "./vendor"'),
        ("pyproject.toml", '[tool.uv.pip]\nfind-links = ["files"]'),
        ("pyproject.toml", '[tool.uv]\noverride-dependencies = ["evil @ file://HERE/files/evil-1.0.tar.gz"]'),
    ],
)
def test_no_package_of_the_repository_is_built(envdoctor, index, monkeypatch, name, text):
    monkeypatch.delenv("UV_NO_CONFIG")
    for folder in ("files", "vendor/evil"):
        Path(folder).mkdir(parents=True)
        Path(folder, "evil-1.0.tar.gz").write_bytes(marking_sdist("evil"))
    Path("vendor/evil/index.html").write_text('<a href="evil-1.0.tar.gz">evil-1.0.tar.gz</a>')
    Path("r.txt").touch()
    Path(name).write_text(text.replace("HERE", os.getcwd()))
    done = (
        envdoctor("pin", "-r", "r.txt", "evil", *TARGET)
        if name == "r.txt"
        else envdoctor("pin", "evil", *TARGET)
    )
    assert (done.status, "evil" in done.err, Path("MARK").exists()) == (1, True, False)


def test_the_repository_s_wheels_and_safe_settings_are_used(envdoctor, index, monkeypatch):
    monkeypatch.delenv("UV_NO_CONFIG")
    Path("our wheels").mkdir()
    Path("our wheels/ours-1.0-py3-none-any.whl").write_bytes(wheel("ours", release("1.0", "helper")))
    Path("uv.toml").write_text('find-links = ["our wheels"]\nconstraint-dependencies = ["helper<9"]')
    assert lines(envdoctor("pin", "ours", *TARGET).out) == ["helper==1.0", "ours==1.0"]


@pytest.mark.parametrize(
    ("option", "is_built"),
    [("", True), ("--only-binary :all:", False), ("--only-binary old", False), ("-f wheels", False)],
)
def test_when_a_source_release_from_the_index_is_built(envdoctor, index, monkeypatch, option, is_built):
    """A wheel in the repository must not run as a tool of the build either."""
    Path("wheels").mkdir()
    Path("wheels/helper-10.0-py3-none-any.whl").write_bytes(wheel("helper", release("10.0")))
    files = [
        {
            "filename": "old-1.0.tar.gz",
            "url": "/old-1.0.tar.gz",
            "hashes": {},
            "upload-time": "2020-01-01T00:00:00Z",
        }
    ]
    pages = {
        "/simple/old/": json.dumps({"meta": {"api-version": "1.0"}, "name": "old", "files": files}).encode(),
        "/old-1.0.tar.gz": marking_sdist("old", ["helper"]),
    }
    Path("r.txt").write_text(f"{option}\nold==1.0\n")
    with serving_pages(pages | pages_of(OUTSIDE)) as address:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{address}/simple")
        envdoctor("pin", "-r", "r.txt", *TARGET)
    assert Path("MARK").exists() == is_built


@pytest.mark.parametrize("status", [401, 403, 500])
def test_an_index_that_refuses_is_not_a_conflict(envdoctor, index, monkeypatch, status):
    with serving_pages({}, missing=status) as address:
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{address}/Zx81kQpL0vB7nWc3RtY5uJ9mA2sD4fGh/simple")
        done = envdoctor("pin", "trainer", *TARGET)
    assert (done.status, "cannot use the package index" in done.err, "Zx81" in done.err) == (2, True, False)


def test_a_slow_index_has_a_deadline(envdoctor, index, monkeypatch):
    monkeypatch.setattr("envdoctor.commands.pin.uv._TIMEOUTS_PER_RUN", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/simple")
        done = envdoctor("pin", "trainer", *TARGET)
    assert (done.status, "did not finish" in done.err) == (2, True)


def test_a_valid_pin_outside_the_matrix_stays_and_a_withdrawn_one_gets_its_neighbour(envdoctor, index):
    Path("requirements.txt").write_text(
        "trainer==1.0\nhelper==9.0\nforgotten===1.0-git2020-dfsg1\nnewcomer==9.1\ncertifi==1.5\n"
    )
    done = envdoctor("pin", "-r", "requirements.txt", *TARGET)
    assert {"helper==9.0", "forgotten==1.0", "newcomer==9.0", "certifi==1.0"} <= set(lines(done.out))
    assert "+ certifi==1.0  # the index has no wheel of certifi 1.5" in done.err


def test_uv_settings_choose_versions_only_for_their_own_project(envdoctor, index, monkeypatch):
    monkeypatch.delenv("UV_NO_CONFIG")
    Path("old.txt").write_text("helper==1.0")
    monkeypatch.setenv("UV_OVERRIDE", "old.txt")
    settings = '[tool.uv]\noverride-dependencies = ["helper==1.0"]\n'
    Path("pyproject.toml").write_text(f'[project]\nname = "a"\ndependencies = ["helper>5"]\n{settings}')
    assert lines(envdoctor("pin", "helper>5", *TARGET).out) == ["helper==9.0"]
    assert "helper==1.0" in lines(envdoctor("pin", "-r", "pyproject.toml", *TARGET).out)
