"""Takes the secrets of URLs, and a terminal's colour codes, out of text before it leaves hvdsafe.

Every line that is printed or logged, every file that is stored and every event passes through here. So does text that
is about to be cut short, since half a URL may no longer show where its secret ends.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

_HIDDEN = "..."
# Also as repr() spells them, since the text of some exceptions is one.
_TERMINAL_CODE = re.compile(r"(?:\x1b|\\x1b)(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)|\(B)")
_SCHEME = r"[A-Za-z][A-Za-z0-9+]{0,30}://"
# The first takes a whole word, since a password or query may hold a URL. The second takes each URL that is left in it.
_URLS = (re.compile(rf"({_SCHEME})(\S+)"), re.compile(rf"({_SCHEME})((?:(?!{_SCHEME})\S)+)"))
_PASSWORD_AS_PORT = re.compile(r"(?<=nonnumeric port: ['\"])\S+")  # how urllib refuses a URL with a login
_PATH_OF_A_REQUEST = re.compile(r"(?<=with url: )/\S+")  # urllib3 names the host apart
_QUERY = re.compile(r"(?<=\?)[\w%.-]+=\S+")
_END_OF_PATH = re.compile(r"[?#]|;(?=\w+=|\.\.\.)|$")
_PUNCTUATION = "'\")]}>,;."
_HOST = re.compile(r"(\[[\w:.%]*\]|[^:]*)(:\d*)?")
# Under these, the host and the path say where data is. Under others, such as Apprise's, they may be the token.
_STORAGE_SCHEME = re.compile(
    r"(s3\w?|gc?s|az\w*|abfss?|wasbs?|oss|\w*hdfs|hf|file|s?ftps?|ssh|git|nfs|tcp\d?|grpc|env|unix|etcd|rediss?"
    r"|postgres\w*|mysql|sqlite|mongodb|amqps?)(\+\w+)?://",
    re.IGNORECASE,
)
_WEB_SCHEME = re.compile(r"(\w+\+)?(http|ws)s?://", re.IGNORECASE)
_BEFORE_A_TOKEN = re.compile(r"\w*(hook|token|secret|key)s?\d?|services|notify|ping|trigger", re.IGNORECASE)
_TOKEN = re.compile(r"(?=[^\W_]*\d)(?=[^\W_]*[a-z])[^\W_]{16}|\w{8}(-\w{4}){3}-\w{12}|:[\w-]{16}", re.IGNORECASE)

_known_urls: set[str] = set()


def hide_in_full(urls: Iterable[str]) -> None:
    """Registers URLs that are secrets as a whole, as those of the option `notify` are."""
    _known_urls.update(urls)


def text(given: str) -> str:
    if "\x1b" in given or "\\x1b" in given:
        given = _TERMINAL_CODE.sub("", given)
    if ":\\/\\/" in given:  # JSON may escape slashes
        given = given.replace("\\/", "/")
    if "nonnumeric port" in given:
        given = _PASSWORD_AS_PORT.sub(_HIDDEN, given)
    if "://" in given:
        for url in tuple(_known_urls):
            given = given.replace(url, f"{url.partition('://')[0]}://{_HIDDEN}")
        for pattern in _URLS:
            given = pattern.sub(lambda url: url[1] + _after_the_scheme(url[1], url[2]), given)
    if "with url: /" in given:
        given = _PATH_OF_A_REQUEST.sub(lambda path: _without_tokens(path[0]), given)
    if "?" in given:
        given = _QUERY.sub(lambda query: _HIDDEN + _split_off_punctuation(query[0])[1], given)
    return given


def data(given: Any) -> Any:
    """Scrubs every text in what JSON can hold."""
    if isinstance(given, str):
        return text(given)
    if isinstance(given, dict):
        return {key: data(item) for key, item in given.items()}
    if isinstance(given, (list, tuple)):
        return [data(item) for item in given]
    return given


def _split_off_punctuation(word: str) -> tuple[str, str]:
    # The dots of an earlier scrub stay with the word, so that a second one changes nothing.
    body = word.rstrip(_PUNCTUATION)
    end = len(body) + len(_HIDDEN) * word.startswith(_HIDDEN, len(body))
    return word[:end], word[end:]


def _after_the_scheme(scheme: str, word: str) -> str:
    rest, punctuation = _split_off_punctuation(word)
    login, at, rest = rest.rpartition("@")  # the last one, since a password may hold any character
    place, mark = _END_OF_PATH.split(rest)[0], _END_OF_PATH.search(rest)
    host, slash, path = place.partition("/")
    is_web = bool(_WEB_SCHEME.fullmatch(scheme))
    # After a ? the @ may be the query's, and a host with a bad port is a login that was cut short.
    if re.search(r"[?#]", login) or not _HOST.fullmatch(host) or not (is_web or _STORAGE_SCHEME.fullmatch(scheme)):
        return _HIDDEN + punctuation
    query = mark[0] + _HIDDEN if mark and mark[0] else ""
    shown = host + slash + (_without_tokens(path) if is_web else path)
    return (_HIDDEN + at if at else "") + shown + query + punctuation


def _without_tokens(path: str) -> str:
    """Cuts a path off where it begins to look like that of a webhook."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if _TOKEN.search(part) or (index and _BEFORE_A_TOKEN.fullmatch(parts[index - 1])):
            return "/".join([*parts[:index], _HIDDEN])
    return path
