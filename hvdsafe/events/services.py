"""What chat services need: which URLs take their own format, and text that none of them reads as markup."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Sequence

from hvdsafe.util import values

# These refuse the event's JSON, or accept and drop it. A Discord URL that ends in /slack reads it, as Slack does.
_WITH_OWN_FORMAT = {
    "Discord": r"(\w+\.)?discord(app)?\.com/api/(v\d+/)?webhooks/\d+/[\w-]+/?(\?.*)?",
    "Google Chat": r"chat\.googleapis\.com/.*",
    "Teams": r"[^/]+/(powerautomate/.*/)?workflows/\w+/triggers/manual/paths/invoke\b.*",
}
_DISCORD_VARIANT = re.compile(r"(?<=//)\w+\.(?=discord)|(?<=/api/)v\d+/(?=webhooks/)")
# Slack, Discord, Teams and Google Chat mention and link with <...>, and Discord and Mattermost mention with @.
# Their ways of escaping differ, and a URL does not always tell the service, so look-alikes stand in for these signs.
_LOOK_ALIKES = str.maketrans(
    {
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "@": "\N{FULLWIDTH COMMERCIAL AT}",
    }
)
_ENTITY = re.compile(r"&(?=#?\w+;)")  # Markdown would turn it into any of those


def with_own_format(url: str) -> str:
    """Returns the name of the service if it needs Apprise for that web URL, and otherwise nothing."""
    found = [name for name, place in _WITH_OWN_FORMAT.items() if re.fullmatch(f"(?i)https?://{place}", url)]
    return found[0] if found else ""


def for_apprise(url: str) -> str | None:
    """Returns the URL as Apprise knows it, or None for one that takes the event's JSON."""
    if not values.is_web_url(url):
        return url
    if with_own_format(url) == "Discord":
        return _DISCORD_VARIANT.sub("", url).replace("thread_id=", "thread=")
    return url if with_own_format(url) else None


def problems_with(urls: Sequence[str]) -> list[str]:
    """Returns a warning for each URL that no event can reach. URLs are secrets, so it quotes none."""
    return [
        f"notify URL {number} gets no events. {with_own_format(url)} needs Apprise: pip install 'hvdsafe[notify]'."
        for number, url in enumerate(urls, 1)
        if with_own_format(url) and importlib.util.find_spec("apprise") is None
    ]


def without_markup(text: str) -> str:
    """Returns a line in which no chat service finds a mention, or a link with a text of its own."""
    return _ENTITY.sub("& ", text.translate(_LOOK_ALIKES)).replace("](", "] (")
