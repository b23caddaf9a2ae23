"""Tells whose code a Python file is: the user's, a library's or hvdsafe's."""

from __future__ import annotations

import os
import re

from hvdsafe.model.signatures import Signature

# Stored reports have the paths of the release that wrote them, so this lists earlier folders too.
_OUR_PATH = re.compile(
    r"/hvdsafe/((adapters(/\w+)?|backends|cli|frameworks|gpu|keras|launchers|link|rank|record|rescuing|retry|util"
    r"|supervisor|votes)/\w+|keras|savers|threads|__main__)\.py$"
)
_LIBRARY_PATH = re.compile(
    r"/(site|dist)-packages/(?!hvdsafe/drill/)|/lib/python3[.\d]*t?/(?!\w+-packages/)|^<|/bin/hvdsafe$"
)


def is_users(file: str) -> bool:
    return not (_LIBRARY_PATH.search(file) or is_ours(file) or Signature.GENERATED_FILE.is_in(file))


def is_ours(file: str) -> bool:
    return bool(_OUR_PATH.search(file))


def short_path(file: str) -> str:
    """Returns a library's file without the folder that it is installed in."""
    return re.sub(r".*/((site|dist)-packages|python3[.\d]*t?)/", "", file)


def file_and_line(file: str, line: int) -> str:
    """Returns a place as messages name it, such as train.py:41."""
    return f"{os.path.basename(file)}:{line}"
