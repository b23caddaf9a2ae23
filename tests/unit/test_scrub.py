import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdsafe.util.text import printable, shorten

URLS = [
    "https://bob:SECRET@data.example/x?sig=SECRET",
    "https://SECRET@git.example/repo",
    "s3://AKIA:ab/SECRET@bucket/x",
    "postgres://u:p@SECRET@db.example/x",
    "postgresql+psycopg2://u:a?SECRET#SECRET@db.example/x",
    "redis://:it's(SECRET)@db.example",
    "https://data.example/x?mail=a@b.example&sig=SECRET",
    "https://data.example/x?SECRET",
    "https://app.example/#access_token=SECRET",
    "https://chat.example/hooks/SECRET",
    "https://hooks.slack.com/services/T0/B0/SECRET",
    "https://discord.com/api/webhooks/123/SECRET",
    "https://api.telegram.org/bot123456:AAE-SECRET-0123456789/sendMessage",
    "https://any.example/v1/0a1b2c3d4eSECRET5f6a",
    "slack://SECRET/SECRET",
    '{"data":"s3://b/x","hook":"https://hooks.slack.com/services/T0/B0/SECRET"}',
    "https://a.example/x,tgram://123456:SECRET/99",
    "s3://b,slack://T1/B1/SECRET",
    "https://a.example/x?next=https://b.example&sig=SECRET",
    r"https:\/\/bob:SECRET@data.example\/x",
    "https://data.example/x;password=SECRET",
    "InvalidURL: nonnumeric port: 'SECRET@data.example'",
    "HTTPSConnectionPool(host='a.example', port=443): Max retries exceeded with url: /services/SECRET?k=SECRET",
    "https://bob:\x1b[1mSECRET\x1b[0m@data.example",
]


@pytest.mark.parametrize("url", URLS)
def test_no_secret_is_left_wherever_the_text_is_cut(url):
    for around in ("{}", "failed for '{}'.", "({}, https://other.example)"):
        text = around.format(url)
        assert all("SEC" not in shorten(text, limit) for limit in range(4, len(text) + 2))
        assert printable(printable(text)) == printable(text) and "SEC" not in printable(text)


@pytest.mark.parametrize(
    "text",
    [
        "cannot read https://data.example:8443/train/shard-00017-of-01024.tar.",
        "saved to gs://bucket/run7/rescue-1798283867842 and tcp://[::1]:29500, or file:///tmp/store",
        "Is it there? x=1, me@example.org",
    ],
)
def test_what_only_says_where_data_is_stays(text):
    assert printable(text) == text


def test_colour_codes_are_dropped_and_other_control_characters_are_shown():
    assert printable("\x1b[1;31mred\x1b[0m \x1b]0;title\x07" + repr("\x1b[2J") + "\n") == r"red ''\n"


@given(st.lists(st.sampled_from(["https://", "s3://", "a", ":", "@", "/", "?", "#", ".", "k=v", " ", "'", "hooks"])))
def test_any_mix_of_a_urls_parts_gives_one_line(parts):
    assert printable("".join(parts)).isprintable()
