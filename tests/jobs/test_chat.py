"""What each chat service gets, held against what its documentation asks for.

The pages are Discord's "Execute Webhook", Google Chat's "Format messages", Teams's "Create and send messages", Slack's
"Message formatting" and Mattermost's "Incoming webhooks".
"""

import re
import time
from urllib.parse import urlsplit

import pytest

from hvdsafe.events import delivery, event, services
from hvdsafe.options import Options, resolve
from tests.jobs.chat_proxy import ChatProxy

URLS = {
    "discord": "https://discord.com/api/webhooks/123456789012345678/" + "a1" * 34,
    "google": "https://chat.googleapis.com/v1/spaces/AAAA1234/messages?key=k3y&token=t0ken",
    "teams": "https://prod-1.westus.logic.azure.com:443/workflows/0a1b2c3d/triggers/manual/paths/invoke"
    "?api-version=2016-06-01&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig=s1gnature",
    "slack": "https://hooks.slack.com/services/T000/B000/XXXX",
    "mattermost": "https://chat.example/hooks/t0ken",
}
QUOTED = "<!channel> @everyone &#64;here <users/all> <at>Ops</at> <@&1> <https://a.example|x> [x](https://a.example)"
MARKUP = re.compile(r"[<>@]|&#?\w+;|\]\(")


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    with ChatProxy(tmp_path, [urlsplit(url).hostname for url in URLS.values()]) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        yield proxy


def send(url, text="ValueError: " + QUOTED, seconds=20):
    news = event.make(event.Kind.ABORT, text, name="asr", job="j1", attempt=1)
    options = Options(**resolve({"notify": url, "notify_timeout": seconds}))
    return delivery.deliver(news, delivery.Receivers.of_this_process(options))


def discord_text(body):
    assert set(body) <= {"content", "tts", "wait", "avatar_url"} and len(body["content"]) <= 2000
    return body["content"]


def google_text(body):
    assert set(body) == {"text"}
    return body["text"]


def teams_text(body):
    (attachment,) = body["attachments"]
    assert body["type"] == "message" and attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    card = attachment["content"]
    assert card["type"] == "AdaptiveCard" and "entities" not in card["msteams"]
    return " ".join(block["text"] for block in card["body"] if block["type"] == "TextBlock")


TEXT_OF = {"discord": discord_text, "google": google_text, "teams": teams_text}


@pytest.mark.parametrize("service", URLS)
def test_each_service_gets_its_format_and_no_markup(proxy, service):
    assert send(URLS[service]) == {}
    ((place, body),) = proxy.posts
    assert place.partition("?")[0].endswith(urlsplit(URLS[service]).path)
    text = TEXT_OF.get(service, lambda body: body["text"])(body)
    assert "ValueError" in text and "hvdsafe, asr, job j1" in text
    assert not MARKUP.search(text.replace("&amp;", "")), text


@pytest.mark.parametrize("service", TEXT_OF)
def test_a_long_text_fits_and_keeps_the_experiment_s_name(proxy, service):
    assert send(URLS[service], "x_ " * 2000) == {}
    assert "asr" in TEXT_OF[service](proxy.posts[0][1])


@pytest.mark.parametrize("service", ["slack", "google"])
def test_a_429_is_honoured_and_a_5xx_is_tried_again(proxy, service):
    proxy.refusals = [(429, {"Retry-After": "1.5"}), (503, {})]
    began = time.monotonic()
    assert send(URLS[service]) == {} and len(proxy.posts) == 3
    assert time.monotonic() - began >= 1.5


@pytest.mark.parametrize("refusal", [(429, {"Retry-After": "3600"}), (404, {})])
def test_no_try_is_made_that_cannot_help(proxy, refusal):
    proxy.refusals = [refusal]
    assert str(refusal[0]) in send(URLS["slack"])["notify URL 1"] and len(proxy.posts) == 1


def test_a_thread_of_discord_gets_its_message(proxy):
    assert send(URLS["discord"] + "?thread_id=42") == {} and proxy.posts[0][0].endswith("?thread_id=42")


def test_the_variants_of_a_url_go_the_right_way():
    assert services.for_apprise(URLS["discord"] + "/slack") is None
    assert services.for_apprise(URLS["discord"].replace("//", "//ptb.").replace("api/", "api/v10/")) == URLS["discord"]
    newer = "https://e.environment.api.powerplatform.com/powerautomate/automations/direct/workflows/0a/triggers/manual"
    assert services.with_own_format(f"{newer}/paths/invoke?sig=s") == "Teams"


def test_a_missing_apprise_is_said_at_the_start(jobs):
    (jobs.folder / "starts.py").write_text(
        "import sys\nsys.modules['apprise'] = None\nimport hvdsafe\nhvdsafe.init(backend='mpi')\nprint('goes on')\n"
    )
    outcome = jobs.run_program("starts.py", launcher=[], notify=URLS["discord"])
    assert outcome.status == 0 and re.search(r"(?s)Discord needs Apprise.*goes on", outcome.log), outcome.log
    assert "a1a1" not in outcome.log
