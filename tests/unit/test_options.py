import dataclasses
import datetime
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hvdsafe
from hvdsafe.options import Options, Timeout, resolve, settle
from hvdsafe.util.text import pack_ranks, printable, unpack_ranks

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [(90, 90), ("100.", 100), (" 10 min ", 600), ("2H", 7200), ("1:30:00", 5400), ("1h 30m", 5400), ("1e3", 1000),
     ("1-00:00:00", 86400), ("'90s'", 90), ("90s\r", 90), (datetime.timedelta(minutes=2), 120), ("OFF", math.inf),
     (False, math.inf), (1e99, math.inf), (10**400, math.inf)],
)  # fmt: skip
def test_durations_as_people_type_them(typed, seconds):
    assert resolve({"busy_timeout": typed}, environ={}) == {"busy_timeout": seconds}


@pytest.mark.parametrize(("typed", "value"), [("True", True), (" yes", True), (1, True), ("0", False), (False, False)])
def test_booleans(typed, value):
    assert resolve({"enabled": typed}, environ={}) == {"enabled": value}


@pytest.mark.parametrize(
    ("name", "typed", "remedy"),
    [("timeout", 0, "'off'"), ("timeout", -5, "above zero"), ("timeout", math.nan, "above zero"),
     ("timeout", True, "90s"),
     ("timeout", "10 mni", "'min'"), ("timeout", "1:30", "1:30:00 or 0:01:30"), ("timeout", "1,5", "90s"),
     ("timeout", "atuo", "'auto'"), ("action", "wran", "'warn'"), ("exit_code", 256, "1 to 255"),
     ("enabled", "ture", "'true'"), ("ports", "9-1", "range"), ("stop_signal", "KILL", "SIGUSR1"), ("dir", 3, "path")],
)  # fmt: skip
def test_bad_values_are_refused_by_name(name, typed, remedy):
    with pytest.raises(hvdsafe.OptionError, match=f"for {name} .*{re.escape(remedy)}"):
        resolve({name: typed}, environ={})


@pytest.mark.parametrize(
    ("source", "meant"),
    [({"arguments": {"timout": 1}}, "timeout"), ({"config": {"hvdsafe-warn-after": 1}}, "hvdsafe_warn_after"),
     ({"environ": {"HVDSAFE_EXITCODE": "1"}}, "HVDSAFE_EXIT_CODE")],
)  # fmt: skip
def test_misspelt_names_get_a_suggestion(source, meant):
    with pytest.raises(hvdsafe.OptionError, match=f"Did you mean '{meant}'"):
        resolve(**{"arguments": {}, "environ": {}, **source})


def test_the_environment_wins_over_arguments_and_those_over_the_config():
    config = SimpleNamespace(
        typed_dict={"hvdsafe_exit_code": 1, "hvdsafe_warn_after": 1, "other": 1, "hvdsafe": hvdsafe},
        dict={"hvdsafe_dir": ["a", "b"], "hvdsafe_timeout": ["auto:5m"]},
    )
    chosen = resolve({"exit_code": 2, "warn_after": 2}, config, {"HVDSAFE_EXIT_CODE": "3", "HVDSAFE_DIR": " "})
    assert chosen == {"exit_code": 3, "warn_after": 2, "dir": "a,b", "timeout": (300, True)}


@given(st.sampled_from([field.name for field in dataclasses.fields(Options)]), st.text() | st.floats() | st.integers())
def test_any_value_is_taken_or_refused_clearly(name, value):
    try:
        assert name in resolve({name: value}, environ={})
    except hvdsafe.OptionError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("first", "second", "settled"),
    [
        ({"timeout": "5s"}, {}, {"timeout": Timeout(5)}),
        ({"timeout": "10m"}, {}, {}),
        ({"timeout": "auto:2h"}, {"timeout": "1h"}, {"timeout": Timeout(7200)}),
        ({"busy_timeout": "off"}, {"busy_timeout": 1}, {"busy_timeout": math.inf}),
        ({"action": "abort", "enabled": False}, {"action": "warn"}, {"action": "warn", "enabled": False}),
        ({"stop_signal": "TERM"}, {}, {"stop_signal": 15}),
        ({"dir": "/here"}, {"dir": "/there"}, {}),
    ],
)
def test_ranks_settle_their_differences(first, second, settled):
    given = [resolve(options, environ={}) for options in (first, second)]
    assert settle(given, 0) == settle(given, 1) == settle(given[::-1], 0) == settled


def test_none_is_the_default_and_timings_can_be_off():
    assert resolve({"timeout": None, "timings": "Off"}, environ={}) == {"timings": ""}


@pytest.mark.parametrize("name", ["timeout", "busy_timeout", "dir", "timings", "interface", "enabled"])
@pytest.mark.parametrize("typed", ["None", "none", "'None'", "null"])
def test_the_text_none_is_refused_where_the_default_is_not_off(name, typed):
    with pytest.raises(hvdsafe.OptionError, match=r"its default; 'off'"):
        resolve({}, environ={f"HVDSAFE_{name.upper()}": typed})


@pytest.mark.parametrize("name", ["notify", "notify_command", "metrics_file", "stop_signal", "gpu_dump", "debug"])
def test_the_text_none_is_off_where_that_is_the_default(name):
    assert Options(**resolve({name: "None"}, environ={})) == Options()


def test_the_text_none_removes_no_limit_of_a_call():
    with pytest.raises(hvdsafe.OptionError, match="'off'"):
        hvdsafe.section("upload", timeout="None")


@pytest.mark.parametrize("name", ["dir", "metrics_file", "timings"])
def test_a_switch_is_no_path(name):
    with pytest.raises(hvdsafe.OptionError, match=r"write \./True"):
        resolve({name: "True"}, environ={})
    assert resolve({name: "./True"}, environ={}) == {name: "./True"}


@pytest.mark.parametrize("quote", "'\"")
def test_quotes_are_stripped_from_every_option(quote):
    paths = {"dir": "my reports", "timings": "t.json", "debug": "debug.log", "metrics_file": "job.prom"}
    others = {"interface": "ib0", "ports": "1-2", "notify": "https://a.example", "notify_command": "cat >> told"}
    others["name"] = "bert large"
    plain = {**{field.name: field.metadata["default"] for field in dataclasses.fields(Options)}, **paths, **others}
    quoted = {name: f"{quote}{value}{quote}\r" for name, value in plain.items()}
    assert resolve(quoted, environ={}) == resolve(plain, environ={})


def test_a_command_keeps_the_quotes_that_it_needs(tmp_path):
    (tmp_path / "tell me").touch()
    for command in (f"'{tmp_path}/tell me'", "'tell' 'me'"):
        assert resolve({"notify_command": command}, environ={}) == {"notify_command": command}


def test_the_options_page_matches_the_table():
    page = (Path(__file__).parents[2] / "docs/options.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \| (\S+) \|", page, re.MULTILINE))
    defaults = {field.name: field.metadata["default"] for field in dataclasses.fields(Options)}
    assert documented == {name: f"`{default}`" if default else "unset" for name, default in defaults.items()}


@given(st.sets(st.integers(0, 99)))
def test_rank_lists_survive_packing(ranks):
    assert unpack_ranks(pack_ranks(ranks), 100) == ranks


@given(st.text())
def test_users_text_cannot_forge_a_line(text):
    assert printable(text).isprintable()


@pytest.mark.parametrize(
    "typed",
    [
        "https://a.example/x?to=1,2 HTTP://b.example",
        " 'https://a.example/x?to=1,2', 'HTTP://b.example'\r\n",
        "https://a.example/x?to=1,2,HTTP://b.example",
        "https://a.example/x?to=1,2;HTTP://b.example",
        ["https://a.example/x?to=1,2", "HTTP://b.example", "HTTP://b.example"],
    ],
)
def test_urls_as_people_list_them(typed):
    options = Options(**resolve({"notify": typed}, environ={}))
    assert options.notify == ("https://a.example/x?to=1,2", "HTTP://b.example") and "example" not in repr(options)


@pytest.mark.parametrize("given", [{"notify": "hooks.example/secret"}, {"notify_command": ["curl", "secret"]}])
def test_a_bad_secret_is_refused_without_being_quoted(given):
    with pytest.raises(hvdsafe.OptionError, match="expected") as refusal:
        resolve(given, environ={})
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        (9400, ("127.0.0.1", 9400)),
        (" '9400'\r\n", ("127.0.0.1", 9400)),
        (":9400", ("0.0.0.0", 9400)),
        ("Node-7.example:9400", ("node-7.example", 9400)),
        (("192.0.2.1", 9400), ("192.0.2.1", 9400)),
        ("[::]:9400", ("::", 9400)),
        ("off", None),
    ],
)
def test_the_metrics_port_is_on_loopback_unless_an_address_is_given(typed, address):
    assert resolve({"metrics_port": typed}, environ={}) == {"metrics_port": address}


@pytest.mark.parametrize(("port", "expected"), [("tcp://10.0.0.7:9400", False), ("9400", True)])
def test_the_variables_of_a_kubernetes_service_are_no_options(port, expected):
    names = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_9400_TCP", "PORT_9400_TCP_PROTO"]
    environ = {f"{service}_{name}": "1" for service in ("HVDSAFE", "HVDSAFE_METRICS") for name in names}
    environ.update(HVDSAFE_PORT="tcp://10.0.0.8:80", HVDSAFE_METRICS_PORT=port)
    assert ("metrics_port" in resolve({}, environ=environ)) == expected
    with pytest.raises(hvdsafe.OptionError, match="Did you mean"):
        resolve({}, environ={**environ, "HVDSAFE_TIMOUT": "5"})
