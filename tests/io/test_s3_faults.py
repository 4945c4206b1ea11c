"""S3's own error replies, which SeaweedFS cannot be made to give."""

from urllib.parse import parse_qs, urlsplit

import pytest

from pipeline.io import remote, storage

pytestmark = pytest.mark.slow


@pytest.fixture
def s3(web, monkeypatch):
    settings = {"ENDPOINT_URL": web.url, "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "us-east-1"}
    for name, value in (settings | {"MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return web


def fail(request, status, code):
    request.reply(status, f"<Error><Code>{code}</Code><Message>It failed.</Message></Error>".encode())


@pytest.mark.parametrize(
    ("status", "code", "temporary"),
    [
        (400, "RequestTimeout", True),
        (400, "IncompleteBody", True),
        (400, "ThrottlingException", True),
        (500, "InternalError", True),
        (400, "InvalidArgument", False),
        (403, "AccessDenied", False),
        (501, "NotImplemented", False),
    ],
)
def test_only_a_temporary_failure_is_tried_again(s3, status, code, temporary):
    s3.answer = lambda request: fail(request, status, code)
    with pytest.raises(storage.StorageError) as caught:
        storage.write_bytes("s3://bucket/a", b"data")
    assert (caught.value.transient, len(s3.requests)) == (temporary, remote.ATTEMPTS if temporary else 1)


def test_botocore_repeats_a_single_request(s3, monkeypatch, waits):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    s3.answer = lambda request: request.reply(200) if s3.requests[1:] else fail(request, 400, "RequestTimeout")
    storage.write_bytes("s3://bucket/a", b"data")
    assert (len(s3.requests), waits) == (2, [])


@pytest.mark.parametrize("depth", [None, 1])
def test_a_listing_goes_on_from_the_page_that_failed(s3, depth):
    asked = []

    def answer(request):
        page = int(parse_qs(urlsplit(request.path).query).get("continuation-token", ["0"])[0])
        asked.append(page)
        if page and asked.count(page) < 3:
            return fail(request, 500, "InternalError")
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page + 1}</NextContinuationToken>"
        file = f'<Contents><Key>in/{page}.png</Key><Size>5</Size><ETag>"tag"</ETag></Contents>'
        request.reply(200, f"<ListBucketResult>{more if page < 3 else ''}{file}</ListBucketResult>".encode())

    s3.answer = answer
    found = storage.walk("s3://bucket/in", lambda name: True, depth)
    assert {name: entry.version for name, entry in found.items()} == {f"{page}.png": "5-tag" for page in range(4)}
    assert asked == [0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
