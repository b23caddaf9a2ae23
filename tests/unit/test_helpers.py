"""How helper processes and late hooks find their modules."""

import subprocess
import sys

from hvdsafe.adapters import late_hooks
from hvdsafe.util import spawn


def test_a_helper_imports_from_the_prefix_of_each_package_and_not_from_the_script_s_folder(tmp_path, monkeypatch):
    files = {
        "script/dependency.py": "print('the script')",
        "a/lib/site-packages/library.py": "import dependency",
        "b/lib/site-packages/dependency.py": "print('the package')",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", [*(str((tmp_path / name).parent) for name in files), *sys.path])
    assert spawn.start("library", stdout=subprocess.PIPE).communicate(timeout=30)[0] == b"the package\n"


def test_a_late_hook_is_in_place_as_soon_as_its_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("def train(steps): return steps")
    monkeypatch.syspath_prepend(tmp_path)
    calls = []
    late_hooks.install([late_hooks.Place("imported_late", "", "train", before=calls.append)])
    from imported_late import train

    assert train(3) == 3 and calls == [3]
