"""Installing hvdsafe changes nothing for a script that does not use it."""

import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.jobs.harness import LIMIT

TRAIN = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # as if they were not installed
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

torch.manual_seed(0)
model, trainer = Model(), lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 2)))
chosen = [trainer.strategy, trainer._accelerator_connector.cluster_environment, *trainer.callbacks]
print("\\nresult:", [type(part).__name__ for part in chosen], model.layer.weight.tolist(), "mpi4py" in sys.modules)
"""


def brought_by(*packages):
    found, unread = set(), list(packages)
    while unread:
        name = canonicalize_name(unread.pop())
        if name not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            unread += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.portable
@pytest.mark.skipif(not find_spec("lightning"), reason="this environment has no Lightning")
def test_a_lightning_script_does_the_same_with_and_without_all_that_hvdsafe_brings(tmp_path):
    def result(*hidden):
        printed = subprocess.check_output([sys.executable, "-c", TRAIN, *hidden], cwd=tmp_path, timeout=LIMIT)
        return printed.partition(b"result:")[2]

    assert not brought_by("hvdsafe") & {"mpi4py", "rich"}
    # Lightning imports these wherever they are installed.
    beside = filter(find_spec, ("accelerate", "deepspeed", "transformers"))
    added = brought_by("hvdsafe") - brought_by("lightning", "torch", *beside)
    assert "pystack" in added
    owners = metadata.packages_distributions().items()
    modules = [module for module, names in owners if added.issuperset(map(canonicalize_name, names))]
    installed = result()
    assert installed == result(*modules) and b"LightningEnvironment" in installed
