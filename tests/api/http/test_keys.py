import math
from pathlib import Path

import pytest

from headway import SchedulingParams, StartupError
from headway.api.http.keys import ANYONE, ApiKey, Keys
from headway.scheduling.sequence import Tenant

VERSION_1 = (Path(__file__).parent / "keys_version_1.toml").read_text("utf-8")


def read(tmp_path, text, secrets=(), encoding="utf-8"):
    (path := tmp_path / "keys.toml").write_bytes(text.encode(encoding))
    return Keys(secrets, path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_setting_of_version_1_is_read(tmp_path, encoding, newline):
    keys = read(tmp_path, VERSION_1.replace("\n", newline), encoding=encoding)
    targets = SchedulingParams(ttft_slo_ms=500, tpot_slo_ms=62.5, buffer_response=True, max_queue_ms=2000)
    assert keys.find("sk-web") == ApiKey(Tenant("café web", 2.5, 100), -1, -10, targets, admin=True)
    assert keys.find("sk-plain") == ApiKey(Tenant("plain", 1, math.inf))
    assert keys.find("") is keys.find(None) is keys.find("sk-é") is None


def test_keys_are_off_only_without_flags(tmp_path):
    assert Keys([], None).find(None) is ANYONE
    assert read(tmp_path, "[keys]").find(None) is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", r"a table for each key, like \[keys.NAME\]"),
        ('SECRET = "alice"\n[keys]', "a table for each key"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        ('{"keys": {"a": {"key": "SECRET"}}}', "isn't valid TOML.*line 1"),
        ("[keys.a]\nkey = SECRET", "isn't valid TOML.*line 2"),
        ('[keys]\nSECRET = "alice"', "a table for each key"),
        ("[keys.a]\nweight = 1", "'keys.a.key': Field required"),
        ('[keys.a]\nkey = "SECRET"\nwieght = 2', "'keys.a.wieght' is unknown; the known settings are key, priority"),
        ('[keys.a]\nkey = "SECRET"\nweight = 0', "'keys.a.weight'"),
        ('[keys.a]\nkey = "SECRET"\nweight = nan', "'keys.a.weight'"),
        ('[keys.a]\nkey = "SECRET"\nadmin = "false"', "'keys.a.admin'"),
        ('[keys.a]\nkey = "SECRET"\npriority = 0\nbest_priority = 1', "better .* than its best_priority"),
        ('[keys.a]\nkey = "SECRET "', "'a' must be printable ASCII"),
        ('[keys.a]\nkey = ""', "not empty"),
        ('[keys."a\\n"]\nkey = "SECRET"', "printable characters"),
        ('[keys.a]\nkey = "SECRET"\n[keys.b]\nkey = "SECRET"', "'a' and 'b' have the same secret"),
        ('[keys.api-key-1]\nkey = "SECRET"', "taken by --api-key"),
        ('version = 2\n[keys.a]\nkey = "SECRET"', "'version': Input should be 1"),
    ],
)
def test_bad_file_names_the_cause_but_no_secret(tmp_path, text, reason):
    with pytest.raises(StartupError, match=reason) as raised:
        read(tmp_path, text, ["another"])
    assert "SECRET" not in str(raised.value)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"absent.*No such file"):
        Keys([], tmp_path / "absent")


def test_key_s_priorities_have_no_effect_under_fcfs():
    assert ApiKey(Tenant("bulk"), priority=5, best_priority=3).priority_for(None, "fcfs") == 0
