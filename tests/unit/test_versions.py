import re
from pathlib import Path

from hvdsafe.adapters import tested_versions

ROOT = Path(__file__).parents[2]


def test_the_newest_versions_are_those_of_the_test_environments():
    files = [*ROOT.glob("tools/requirements*.txt"), *ROOT.glob("tools/stacks/*.txt"), ROOT / "tools/setup-stack"]
    pins = re.findall(r"([\w-]+)==?(\d+)\.(\d+)", " ".join(path.read_text() for path in files))
    aliases = {"pytorch-lightning": "lightning", "tensorflow": "tensorflow-cpu"}
    for name, newest in tested_versions.NEWEST.items():
        found = max((int(major), int(minor)) for pinned, major, minor in pins if pinned == aliases.get(name, name))
        assert newest == "{}.{}".format(*found) and newest in (ROOT / "docs/support.md").read_text(), name


def test_only_a_later_release_is_untested(tmp_path, monkeypatch):
    for name, version in (("torch", "2.17.0+cu132"), ("transformers", "5.27.9"), ("lightning", "2.10.0rc1")):
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert tested_versions.untested() == [("lightning", "2.10.0rc1", "2.6"), ("torch", "2.17.0+cu132", "2.16")]
