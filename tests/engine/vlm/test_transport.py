import base64
import os
import socket
import ssl

import pytest
import trustme
import uvloop
from aiohttp import web
from yarl import URL

from clawfleet.engine.vlm import transport
from clawfleet.engine.vlm.endpoint import proxy_for
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image
from tests.engine.vlm.loopback import KEY, QUESTION, RecordingPermits, completion, connected, serving

CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
CA_FILE = "a1742729.0"  # by `openssl x509 -hash`, of the subject O=lab, OU=lab


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


async def first_fault(url, **fields):
    permits = RecordingPermits(limit=1)
    async with connected(url, permits, retry_deadline_s=0.01, **fields) as client:
        with pytest.raises(Fault):
            await client.ask(QUESTION)
    return permits.outcomes[0]


async def echo(request):
    return web.json_response(completion(f"{request.raw_path} {request.headers['Authorization']}"))


@pytest.mark.parametrize(
    ("suffix", "fields", "seen"),
    [
        ("", {"api_key": "mine"}, "/v1/chat/completions Bearer mine"),
        ("/", {}, "/v1/chat/completions Bearer EMPTY"),
        ("/?api-version=1", {}, "/v1/chat/completions?api-version=1 Bearer EMPTY"),
    ],
)
async def test_requests_go_to_the_endpoint_with_the_key(suffix, fields, seen):
    async with serving(echo) as url, connected(url + suffix, **fields) as client:
        assert (await client.ask(QUESTION)).text == seen


async def test_credentials_in_the_url_are_sent_and_never_shown():
    basic = base64.b64encode(b"ann:pass@word").decode()

    async def tell_all(request):
        assert request.headers["Authorization"] == f"Basic {basic}"
        return web.Response(status=401, text=f"{basic} pass@word {request.query['token']}")

    async with serving(tell_all) as url:
        fault = await first_fault(url.replace("//", "//ann:pass%40word@") + "?token=tokentoken", api_key=KEY)
    assert fault.message == f"{url}/chat/completions: HTTP 401 Unauthorized: *** *** ***"


@pytest.mark.parametrize("padding", [0, 360, 5000])
async def test_an_echoed_key_is_scrubbed_even_where_the_message_is_cut(padding):
    async def leak(request):
        message = f"Bad\nkey\x1b[2J {'.' * padding}{request.headers['Authorization'][7:]}, sorry"
        return web.json_response({"error": {"message": message}}, status=401)

    async with serving(leak) as url:
        fault = await first_fault(url, api_key=KEY)
    assert fault.message.startswith(f"{url}/chat/completions: HTTP 401 Unauthorized: Bad key")
    assert "sk-" not in repr(fault)
    assert fault.message.isprintable()
    assert len(fault.message) < 500


@pytest.mark.parametrize("backend", ["azure_openai", "anthropic", "gemini"])
async def test_no_backends_key_shows_in_a_fault(backend):
    async def tell_all(request):
        return web.Response(status=401, text=f"{request.url} {' '.join(request.headers.values())}")

    async with serving(tell_all) as url:
        fault = await first_fault(url, backend=backend, api_key=KEY)
    assert "***" in fault.message and KEY not in repr(fault)


async def test_a_one_letter_key_does_not_garble_the_message():
    async def deny(request):
        return web.Response(status=401, text="key e has been revoked")

    async with serving(deny) as url:
        assert (await first_fault(url, api_key="e")).message.endswith("key *** has been revoked")


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="the option has another name here")
def test_a_connection_is_probed_while_the_model_thinks(private_tls, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / CA_FILE))
    connect, options = transport.KeepAliveConnector.connect, []

    async def inspect(*args, **keywords):
        connection = await connect(*args, **keywords)
        sock = connection.transport.get_extra_info("socket")
        is_on = sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        options.append((is_on, sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)))
        return connection

    async def ask():
        for tls in (None, private_tls):
            async with serving(echo, tls) as url, connected(url) as client:
                await client.ask(QUESTION)

    monkeypatch.setattr(transport.KeepAliveConnector, "connect", inspect)
    uvloop.run(ask())
    assert options == [(1, 60)] * 2


async def test_a_redirect_is_not_followed():
    paths = []

    async def redirect(request):
        paths.append(request.path)
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    async with serving(redirect) as url:
        fault = await first_fault(url)
    assert (fault.kind, paths) == ("config", ["/v1/chat/completions"])
    assert "/elsewhere" in fault.message


async def test_a_long_request_is_followed_by_303_on_its_own_server_alone():
    seen = []

    async def see_other(request):
        seen.append((request.method, request.query_string))
        if len(seen) == 3:
            return web.json_response(completion("late"))
        return web.Response(status=303, headers={"Location": f"?call={len(seen)}"})

    async def send_away(request):
        return web.Response(status=303, headers={"Location": url})

    async with serving(see_other) as url, connected(url) as client, serving(send_away) as other:
        assert (await client.ask(("x",))).text == "late"
        assert (await first_fault(other)).kind == "config"
    assert seen == [("POST", ""), ("GET", "call=1"), ("GET", "call=2")]


async def test_an_endless_response_is_cut_off():
    async def endless(request):
        response = web.StreamResponse()
        response.enable_compression()
        await response.prepare(request)
        for _ in range(3 * transport.MAX_RESPONSE_BYTES >> 16):
            await response.write(b" " * (1 << 16))
        return response

    async with serving(endless) as url:
        fault = await first_fault(url)
    assert fault.kind == "request"
    assert "4 MiB" in fault.message


async def test_https_to_a_plain_server_is_a_wrong_configuration():
    async with serving(echo) as url:
        assert (await first_fault(url.replace("http", "https"))).kind == "config"


@pytest.fixture
def private_tls(tmp_path, monkeypatch):
    """A server's context, whose authority is in a folder as OpenSSL looks it up, and which nothing trusts yet."""
    for name in CA_VARIABLES:
        monkeypatch.setenv(name, "")
    authority = trustme.CA(organization_name="lab", organization_unit_name="lab")
    authority.cert_pem.write_to_path(tmp_path / CA_FILE)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


@pytest.mark.parametrize("variable", CA_VARIABLES)
async def test_a_private_authority_is_trusted_once_a_variable_names_it(private_tls, tmp_path, monkeypatch, variable):
    async with serving(echo, private_tls) as url:
        fault = await first_fault(url)
        assert fault.kind == "config" and "SSL_CERT_FILE" in fault.message
        monkeypatch.setenv(variable, str(tmp_path if variable.endswith("DIR") else tmp_path / CA_FILE))
        async with connected(url) as client:
            assert (await client.ask(QUESTION)).text == "/v1/chat/completions Bearer EMPTY"


async def test_a_missing_bundle_is_named(private_tls, tmp_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone.pem"))
    async with serving(echo, private_tls) as url:
        fault = await first_fault(url)
    assert fault.kind == "config" and "$REQUESTS_CA_BUNDLE" in fault.message


async def test_an_https_proxy_may_have_a_private_authority_too(private_tls, tmp_path, monkeypatch):
    async def proxy(request):
        return web.json_response(completion("by proxy"))

    monkeypatch.setattr("clawfleet.engine.vlm.endpoint._is_loopback", lambda host: False)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / CA_FILE))
    async with serving(echo) as url, serving(proxy, private_tls) as proxy_url:
        monkeypatch.setenv("HTTP_PROXY", proxy_url.removesuffix("/v1"))
        async with connected(url) as client:
            assert (await client.ask(QUESTION)).text == "by proxy"


@pytest.mark.filterwarnings("error")
async def test_a_large_request_is_sent_whole_with_its_length():
    async def measure(request):
        return web.json_response(completion(str(len(await request.content.read()) == request.content_length > 2e6)))

    async with serving(measure) as url, connected(url) as client:
        assert (await client.ask((Image(bytes(2_000_000)),))).text == "True"


async def test_a_proxy_carries_the_request(monkeypatch):
    monkeypatch.setattr("clawfleet.engine.vlm.endpoint._is_loopback", lambda host: False)

    async def proxy(request):
        return web.json_response(completion(f"{request.url} {request.headers['Proxy-Authorization']}"))

    async with serving(echo) as url, serving(proxy) as proxy_url:
        monkeypatch.setenv("HTTP_PROXY", proxy_url.removesuffix("/v1").replace("//", "//a:b@"))
        async with connected(url) as client:
            assert (await client.ask(QUESTION)).text == f"{url}/chat/completions Basic YTpi"


@pytest.mark.parametrize("form", ["socks5://a:hunter2@{}", "http://a:hunter2@{}x"])
async def test_an_unusable_proxy_variable_is_a_wrong_configuration(monkeypatch, form):
    monkeypatch.setattr("clawfleet.engine.vlm.endpoint._is_loopback", lambda host: False)
    async with serving(echo) as url:
        monkeypatch.setenv("HTTP_PROXY", form.format(URL(url).authority))
        fault = await first_fault(url)
    assert fault.kind == "config"
    assert "proxy" in fault.message
    assert "hunter2" not in fault.message


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("https://model.example/v1", "https://secure.example"),
        ("http://model.example/v1", "http://plain.example:3128"),
        ("http://gpu.lab.example:8000/v1", None),
        ("http://localhost:8000/v1", None),
        ("http://127.0.0.1:8100/v1", None),
        ("http://[::1]:8100/v1", None),
    ],
)
def test_the_proxy_is_chosen_from_the_variables(monkeypatch, url, proxy):
    monkeypatch.setenv("HTTPS_PROXY", "https://secure.example")
    monkeypatch.setenv("all_proxy", "plain.example:3128")
    monkeypatch.setenv("NO_PROXY", ".lab.example")
    assert proxy_for(URL(url)) == proxy
