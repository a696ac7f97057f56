"""The whole harvest, with the real pip and uv, against a small index on loopback."""

import io
import json
import os
import re
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from envdoctor.knowledge.release_files import Release, read_releases
from envdoctor.model.facts import Build
from matrix.harvest.__main__ import main
from matrix.harvest.listing import published
from tests.analysis.libraries import fatbin, library

LINUX = "cp38-abi3-manylinux1_x86_64"


def wheel(name, version, tag="py3-none-any", requires=(), files=None):
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {text}" for text in requires)]
    info, content = f"{name}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in {f"{name}/__init__.py": "", **(files or {})}.items():
            archive.writestr(path, text)
        archive.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *fields]))
        archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
    return f"{name}-{version}-{tag}.whl", content.getvalue()


def sdist(name, version, files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for path, text in {
            "PKG-INFO": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            **files,
        }.items():
            member = tarfile.TarInfo(f"{name}-{version}/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return f"{name}-{version}.tar.gz", content.getvalue()


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        kind, _, name = self.path.strip("/").partition("/")
        self.server.asked.append(self.path)
        files = self.server.files
        headers, status = {"Cache-Control": "no-store", "Accept-Ranges": "bytes"}, 200
        if kind == "simple":
            listed = [
                {"filename": file, "url": f"/files/{file}", "hashes": {}, "size": len(data), **details}
                for file, (data, details) in files.items()
                if file.startswith(f"{name}-")
            ]
            body = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": listed}).encode()
            headers["Content-Type"] = "application/vnd.pypi.simple.v1+json"
        else:
            body = files[name][0]
            if part := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                headers["Content-Range"] = f"bytes {part[1]}-{part[2]}/{len(body)}"
                body, status = body[int(part[1]) : int(part[2]) + 1], 206
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.files, server.asked = {}, []
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        url = f"http://127.0.0.1:{server.server_port}/simple"
        settings = {"PIP_INDEX_URL": url, "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1"}
        settings |= {"UV_DEFAULT_INDEX": url, "UV_NO_CONFIG": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def publish(index, date, file, **details):
    index.files[file[0]] = file[1], {"upload-time": f"{date}T10:00:00Z", **details}


def harvest(folder, listed, *steps):
    published.cache_clear()  # as in a new process
    (folder / "packages.toml").write_text(listed)
    (folder / "neighbours.toml").write_text("[since]")
    return main(
        [f"--matrix={folder}", f"--sources={folder / 'sources'}", *(f"--step={step}" for step in steps)]
    )


def test_declared_facts_builds_and_sources(index, tmp_path):
    compiled = {"vllm/_C.abi3.so": library(gpu=fatbin("70", "80"), needed=["libcudart.so.12"])}
    publish(index, "2023-01-01", wheel("vllm", "0.1"))
    publish(index, "2023-12-01", wheel("vllm", "0.2", LINUX, ["XGrammar == 1"], compiled), yanked=False)
    publish(index, "2025-01-01", wheel("vllm", "0.3", requires=["xgrammar==3"]), yanked="broken")
    publish(index, "2025-02-01", wheel("vllm", "0.4rc1"))
    publish(index, "2025-01-01", wheel("xgrammar", "2"))
    source = {
        "setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')",
        "deepspeed/__init__.py": "",
        "deepspeed.egg-info/top_level.txt": "deepspeed",
        "deepspeed.egg-info/requires.txt": "torch\n\n[sd]\ntriton>=2\n",
    }
    publish(index, "2024-05-01", sdist("deepspeed", "0.14", source), **{"requires-python": ">=3.12"})
    listed = "vllm = { sources = true, binary = true }\ndeepspeed = { sources = true }"

    assert harvest(tmp_path, listed, "metadata", "pins", "contents") == 0

    gone, build = "it needs xgrammar==1, which is no longer published", Build("12", ("70", "80"))
    assert read_releases(tmp_path / "releases") == {
        "deepspeed": [
            Release("0.14", "2024-05-01", ">=3.12", ("torch", 'triton>=2; extra == "sd"'), sdist=True)
        ],
        "vllm": [
            Release("0.2", "2023-12-01", "", ("xgrammar==1",), (LINUX,), uninstallable=gone, build=build),
            Release("0.3", "2025-01-01", "", ("xgrammar==3",), ("py3-none-any",), yanked=True),
        ],
    }
    assert not (tmp_path / "ran").exists()
    with zipfile.ZipFile(tmp_path / "sources/vllm/0.2.zip") as archive:
        assert archive.namelist() == ["vllm/__init__.py", "FILES"]
        assert b"vllm/_C.abi3.so" in archive.read("FILES").split()
    with zipfile.ZipFile(tmp_path / "sources/deepspeed/0.14.zip") as archive:
        assert archive.namelist() == ["deepspeed/__init__.py", "FILES"]


def test_a_bad_file_costs_only_itself_and_the_next_run_goes_on(index, tmp_path, capsys):
    publish(index, "2025-01-01", wheel("trl", "1"))
    publish(index, "2025-01-01", ("peft-1-py3-none-any.whl", b"cut short"))
    assert harvest(tmp_path, "trl = {}\npeft = {}", "metadata") == 1
    assert "metadata of peft 1" in capsys.readouterr().err

    publish(index, "2025-01-01", wheel("peft", "1"))
    publish(index, "2025-01-01", wheel("trl", "1"), yanked=True)
    index.asked.clear()
    assert harvest(tmp_path, "trl = {}\npeft = {}", "metadata") == 0
    releases = read_releases(tmp_path / "releases")
    assert (releases["peft"][0].yanked, releases["trl"][0].yanked) == (False, True)
    assert "/files/trl-1-py3-none-any.whl" not in index.asked


@pytest.mark.parametrize(
    "listed", ["trl = {", "trl = { source = true }", "trl = 1", "trl = { since = 'May' }"]
)
def test_a_malformed_package_list_gets_one_message(tmp_path, capsys, listed):
    assert harvest(tmp_path, listed, "metadata") == 2
    assert "packages.toml" in capsys.readouterr().err


def test_new_requirements_of_other_packages_are_added_by_name(index, tmp_path):
    needs = ["trl>=1", "joblib[fast]", 'colorama; sys_platform == "win32"', 'plot; extra == "plot"']
    publish(index, "2025-01-01", wheel("nltk", "2", requires=needs))
    publish(index, "2025-02-01", wheel("nltk", "3rc1", requires=["later"]))
    publish(index, "2025-01-01", wheel("joblib", "1", requires=['gone; extra == "fast"']))
    (tmp_path / "brings.toml").write_text('# Header\n\n"nltk" = "old"\n"trl" = ""\n')

    assert harvest(tmp_path, "trl = {}", "brings") == 0

    rows = '"joblib" = ""\n"joblib[fast]" = "gone"\n"nltk" = "joblib[fast] old trl"\n'
    assert (tmp_path / "brings.toml").read_text() == "# Header\n\n" + rows


def test_an_absent_name_that_gets_a_release_is_reported(index, tmp_path, capsys):
    publish(index, "2025-01-01", wheel("cuda", "1"))
    publish(index, "2025-01-01", wheel("conda", "1"), yanked="broken")
    publish(index, "2025-01-01", wheel("pywin32", "1", "cp311-cp311-win_amd64"))
    (tmp_path / "uninstallable.toml").write_text('[[absent]]\nnames = "conda cuda pywin32"')
    assert harvest(tmp_path, "", "absent") == 1
    assert "the index now has cuda;" in capsys.readouterr().err


def test_a_file_with_a_dash_in_its_version_is_no_newer_release(index, tmp_path):
    publish(index, "2025-01-01", sdist("dpath", "1.2-70", {}))
    publish(index, "2025-02-01", wheel("dpath", "2", requires=["six"]))
    (tmp_path / "brings.toml").write_text('# Header\n\n"dpath" = ""\n')
    assert harvest(tmp_path, "", "brings") == 0
    assert '"dpath" = "six"' in (tmp_path / "brings.toml").read_text()
