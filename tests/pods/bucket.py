"""A stand-in for Cloud Storage's JSON API on the loopback address: as much as our clients use."""

import base64
import contextlib
import email
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

NAME = "runs"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.turn:
            fault = self.server.fault(self.command, self.path, body)
            if fault != "fail":
                status, content, headers = self.answer(self.command, self.path, body)
            if fault:  # Otherwise the reply is lost, after the work is done.
                status, content, headers = 503, {"error": {"code": 503, "message": "Later."}}, {}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def answer(self, method, address, body):
        url, objects = urlsplit(address), self.server.objects
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/batch"):
            return self.batch(body)
        place = re.search(r"/b/([^/]+)(/o)?/?(.*)", url.path)
        if place is None or place[1] != NAME:
            return 404, {"error": {"code": 404, "message": "No such bucket."}}, {}
        name = unquote(place[3]) or query.get("name")
        if not place[2]:
            return 200, {"name": NAME}, {}
        if method == "GET" and not name:
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter")), {}
        if query.get("uploadType") == "resumable" and "upload_id" not in query:
            name = name or json.loads(body)["name"]
            return 200, {}, {"Location": f"{self.server.url}{address}&upload_id=1&name={name}"}
        if query.get("uploadType") == "multipart":
            boundary = self.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
            _, about, content, _ = re.split(rb"\r?\n?--" + re.escape(boundary), body)
            about, body = (
                re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in (about, content)
            )
            name = json.loads(about)["name"]
        generation = str(objects.get(name, (0,))[0])
        if method in ("GET", "DELETE") and name not in objects:
            return 404, {"error": {"code": 404, "message": "No such object."}}, {}
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "Precondition failed."}}, {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if method == "DELETE":
            del objects[name]
            return 204, b"", {}
        if method != "GET":
            objects[name] = (next(self.server.generations), body)
        elif query.get("alt") == "media":
            return self.media(*objects[name])
        return 200, self.about(name), {}

    def media(self, generation, content):
        headers = {"x-goog-generation": generation}
        if (part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))) is None:
            return 200, content, headers
        start, stop = int(part[1]), min(len(content), int(part[2] or len(content)) + 1)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return 206, content[start:stop], headers

    def about(self, name):
        generation, content = self.server.objects[name]
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "updated": "2025-01-01T00:00:00.000Z",
        }

    def listing(self, prefix, delimiter):
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        deep = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        return {
            "kind": "storage#objects",
            "items": [self.about(name) for name in names if name not in deep],
            "prefixes": sorted({name[: name.index("/", len(prefix)) + 1] for name in deep}),
        }

    def batch(self, body):
        kind = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
        answers = []
        for part in email.message_from_bytes(kind + body).get_payload():
            status, *_ = self.answer(*part.get_payload().split()[:2], b"")
            answers.append(
                f"--b\r\nContent-Type: application/http\r\n\r\nHTTP/1.1 {status} X\r\n\r\n"
            )
        return (
            200,
            "".join([*answers, "--b--"]).encode(),
            {"Content-Type": "multipart/mixed; boundary=b"},
        )


@contextlib.contextmanager
def serve(fault=lambda method, path, body: None):
    """Yields the bucket's objects, and an environment in which no client looks anywhere else.

    ``fault`` returns "fail" or "lose" for a request that is to be answered with an error.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        address = f"127.0.0.1:{server.server_port}"
        server.url, server.objects, server.fault = f"http://{address}", {}, fault
        server.turn, server.generations = threading.Lock(), itertools.count(1)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "STORAGE_EMULATOR_HOST": server.url,
            "TENSORSTORE_GCS_HTTP_URL": server.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "EPATH_USE_TF": "false",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            # A missing file ends the search for credentials.
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent/credentials.json",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": address,
            "GCE_METADATA_ROOT": address,
            "no_proxy": "127.0.0.1",
        }
        try:
            yield server.objects, environment
        finally:
            server.shutdown()


def anonymous():
    """For a process that uses the stand-in. It also waits less, for a lease and between tries."""
    import asyncio

    import fsspec

    from jaxpriv import _runs as locks

    fsspec.config.conf["gcs"] = {"token": "anon"}
    sleep = asyncio.sleep
    asyncio.sleep = lambda seconds: sleep(seconds / 1000)
    locks._SECONDS_PER_RENEWAL = 0.2
