"""Loopback stand-ins for S3 and Google Cloud Storage, enough for the real s3fs and gcsfs.

They are the stand-in Hub with other routes, so they have its faults and its log. A bucket is a
folder in the root. The S3 route for an object is also how a plain web server answers.
"""

import hashlib
import re
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.fake_hub import Handler

_GCS = re.compile(r"(/download)?/storage/v1/b/([^/]+)(?:/o/?(.*))?")
_TIME = "2020-01-01T00:00:00.000Z"


class BucketHandler(Handler):
    def route(self, form):
        url = urlsplit(self.path)
        query, gcs = dict(parse_qsl(url.query)), _GCS.fullmatch(url.path)
        bucket, _, key = (
            f"{gcs[2]}/{gcs[3] or ''}".partition("/") if gcs else url.path[1:].partition("/")
        )
        folder, key = self.hub.root / bucket, unquote(key)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        objects = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        if bucket in self.hub.gated:
            return 403, b"<Error><Code>AccessDenied</Code><Message>No</Message></Error>", {}
        if not objects or (key and key not in objects):
            return 404, b"<Error><Code>NoSuchKey</Code><Message>None</Message></Error>", {}
        if key and gcs and not gcs[1]:
            return 200, _gcs_object(bucket, key, objects[key]), {}
        if key:
            return self.file(objects[key], "")
        prefix = query.get("prefix", "")
        below = [name for name in objects if name.startswith(prefix)]
        deeper = [n for n in below if query.get("delimiter") and "/" in n[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
        files = {name: objects[name] for name in below if name not in deeper}
        if gcs:
            items = [_gcs_object(bucket, name, data) for name, data in files.items()]
            return 200, {"kind": "storage#objects", "items": items, "prefixes": folders}, {}
        return 200, _s3_listing(files, folders), {}


def _gcs_object(bucket, name, data):
    generation = int(hashlib.sha1(data).hexdigest()[:12], 16)
    return {"bucket": bucket, "name": name, "size": str(len(data)), "generation": str(generation)}


def _s3_listing(files, folders):
    parts = [f"<KeyCount>{len(files) + len(folders)}</KeyCount><IsTruncated>false</IsTruncated>"]
    parts += [f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>" for f in folders]
    parts += [
        f"<Contents><Key>{escape(name)}</Key><Size>{len(data)}</Size><LastModified>{_TIME}"
        f'</LastModified><ETag>"{hashlib.sha1(data).hexdigest()}"</ETag></Contents>'
        for name, data in files.items()
    ]
    return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()
