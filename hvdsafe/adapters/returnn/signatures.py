"""How RETURNN shows in stacks."""

from hvdsafe.model.signatures import Signature

PATTERNS = {Signature.LOADER_FILE: r"/returnn/(datasets/|torch/data/|tf/data_pipeline\.py$)"}
