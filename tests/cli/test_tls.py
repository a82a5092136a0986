import asyncio
import shutil
import ssl

import pytest

from headway.api.http import listener as http_listener
from headway.api.http.listener import AcceptLoop, listen, tls_context

PAIR = "--ssl-certfile server.crt --ssl-keyfile server.key"


@pytest.fixture(autouse=True)
def _certificates_at_hand(certificates, tmp_path):
    shutil.copytree(certificates, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--ssl-keyfile server.key", "--ssl-keyfile needs --ssl-certfile"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs needs --ssl-certfile"),
        ("--ssl-certfile server.crt", "no private key in PEM format, and there is no --ssl-keyfile"),
        ("--ssl-certfile server.key --ssl-keyfile server.crt", "--ssl-certfile 'server.key': it holds no certificate"),
        ("--ssl-certfile server.crt --ssl-keyfile other.key", "--ssl-keyfile 'other.key': No such file"),
        ("--ssl-certfile server.crt --ssl-keyfile client.key", "doesn't belong to the first certificate"),
        ("--ssl-certfile server.crt --ssl-keyfile locked.key", "is encrypted. Give --ssl-keyfile-password"),
        ("--ssl-certfile server.crt --ssl-keyfile locked.key --ssl-keyfile-password SECRET", "password is wrong"),
        (f"{PAIR} --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        (f"{PAIR} --ssl-cert-reqs 2 --ssl-ca-certs client.key", "--ssl-ca-certs 'client.key': it holds no certificate"),
        (f"{PAIR} --ssl-ciphers NONSENSE", "selects no cipher"),
    ],
)
def test_bad_tls_setting_is_named(refusal, flags, reason):
    line = refusal(f"serve {flags}")
    assert reason in line
    assert "SECRET" not in line


def test_one_file_may_hold_both_and_ciphers_can_be_chosen(run, tmp_path, caplog):
    (tmp_path / "both.pem").write_text((tmp_path / "server.key").read_text() + (tmp_path / "server.crt").read_text())
    cipher = "ECDHE-ECDSA-AES128-GCM-SHA256"
    context = run(f"serve --ssl-certfile both.pem --ssl-ciphers {cipher} --ssl-ca-certs client.crt").tls
    assert [each["name"] for each in context.get_ciphers() if each["protocol"] != "TLSv1.3"] == [cipher]
    assert context.verify_mode == ssl.CERT_NONE
    assert "certificates aren't checked" in caplog.text


async def test_stalled_handshake_is_dropped_in_silence(certificates, monkeypatch, caplog):
    monkeypatch.setattr(http_listener, "HANDSHAKE_S", 0.05)
    context = tls_context(certificates / "server.crt", certificates / "server.key", None, None, 0, None)
    with listen("127.0.0.1", 0) as listener:
        acceptor = AcceptLoop(listener, asyncio.Protocol, [], context)
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        assert await asyncio.wait_for(reader.read(), 20) == b""
        writer.close()
        acceptor.stop()
    assert not caplog.messages
