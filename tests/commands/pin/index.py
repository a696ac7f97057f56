"""A package index on loopback, with wheels made up on the spot."""

import contextlib
import hashlib
import http.server
import io
import json
import threading
import zipfile


def wheel(name, release):
    data = io.BytesIO()
    folder = f"{name.replace('-', '_')}-{release.version}.dist-info"
    requires = "".join(f"Requires-Dist: {text}\n" for text in release.requires)
    members = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release.version}\n{requires}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(data, "w") as archive:
        for member, text in members.items():
            archive.writestr(zipfile.ZipInfo(f"{folder}/{member}"), text)
    return data.getvalue()


def pages_of(releases, dated=True):
    pages = {}
    for name, found in releases.items():
        files = []
        for release in found:
            filename, content = (
                f"{name.replace('-', '_')}-{release.version}-py3-none-any.whl",
                wheel(name, release),
            )
            pages[f"/files/{filename}"] = content
            files.append(
                {
                    "filename": filename,
                    "url": f"/files/{filename}",
                    "hashes": {"sha256": hashlib.sha256(content).hexdigest()},
                    "yanked": release.yanked,
                }
            )
            files[-1] |= {"upload-time": f"{release.date}T12:00:00Z"} if dated else {}
        pages[f"/simple/{name}/"] = json.dumps(
            {"meta": {"api-version": "1.0"}, "name": name, "files": files}
        ).encode()
    return pages


def serving(releases, dated=True):
    return serving_pages(pages_of(releases, dated))


@contextlib.contextmanager
def serving_pages(pages, missing=404):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in pages else missing)
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
            self.send_header("Content-Length", str(len(pages.get(self.path, b""))))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(pages.get(self.path, b""))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
