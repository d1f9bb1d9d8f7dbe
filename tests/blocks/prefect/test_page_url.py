import httpx
import pytest

from blocks.prefect.server import page_url


@pytest.mark.parametrize(
    ("ui_url", "reply", "base"),
    [
        ("http://ui/prefect/", {"json": {"default_ui": "v2", "v2_base_url": "/prefect/v2"}}, "http://ui/prefect/v2"),
        ("http://ui/v2", {"json": {"default_ui": "v2", "v2_base_url": "/v2"}}, "http://ui/v2"),
        ("http://ui", {"json": {"default_ui": "v1", "v2_base_url": "/v2"}}, "http://ui"),
        ("http://ui", {"json": {"default_ui": "v2", "v2_base_url": "/"}}, "http://ui"),
        ("http://ui", {"json": {"api_url": "/api"}}, "http://ui"),
        ("http://ui", {"text": "<html>Sign in"}, "http://ui"),
    ],
)
def test_a_link_opens_the_ui_that_the_server_prefers(monkeypatch, ui_url, reply, base):
    """The real server's answer is in test_resident.py."""
    monkeypatch.setattr(httpx, "get", lambda *_, **__: httpx.Response(200, **reply))
    assert page_url(ui_url, "runs/flow-run/1") == f"{base}/runs/flow-run/1"
