import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VENDOR = re.compile(
    r"horovod|tensorflow|torch|keras|returnn|nccl|gloo|cuda|slurm|hydra|kubernetes|(?<![a-z])(hvd|tf|o?mpi|pmi|ucx)(?![a-z])"
    r"|mpi(run|ch|4py|exec)",
    re.IGNORECASE,
)


def test_imports_point_the_way_that_the_architecture_page_says():
    table = [
        line.split("|")[1]
        for line in (ROOT / "docs/architecture.md").read_text().splitlines()
        if re.match(r"\| `\w+/`", line)
    ]
    order = re.findall(r"`(\w+)/`", " ".join(table))
    assert set(order) == {path.parent.name for path in ROOT.glob("hvdsafe/*/__init__.py")}
    for index, folder in enumerate(order):
        for path in ROOT.glob(f"hvdsafe/{folder}/**/*.py"):
            imported = set(re.findall(r"^\s*from hvdsafe\.(\w+)", path.read_text(), re.MULTILINE))
            assert not imported & set(order[index + 1 :]), path


@pytest.mark.parametrize("folder", ["diagnosis", "monitor"])
def test_the_core_names_no_vendor_outside_comments(folder):
    paths = list(ROOT.glob(f"hvdsafe/{folder}/**/*.py"))
    # The syntax tree has all names, strings and docstrings, and no comments.
    found = {path.name: VENDOR.search(ast.dump(ast.parse(path.read_text()))) for path in paths}
    assert paths and {name: match[0] for name, match in found.items() if match} == {}


def test_the_files_that_a_new_launcher_or_adapter_needs_are_all_in_use():
    from hvdsafe.launchers import launcher
    from hvdsafe.model.signatures import Signature, Term

    described = [path for path in ROOT.glob("hvdsafe/launchers/*.py") if "\nLAUNCHER = " in path.read_text()]
    assert len(described) == len(launcher.LAUNCHERS)
    assert all(signature.pattern.pattern for signature in Signature) and all(term.text for term in Term)
