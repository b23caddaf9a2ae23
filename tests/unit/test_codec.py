import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdsafe.model import messages
from hvdsafe.model.evidence import Context, ContextState, Evidence, GpuSample, StreamState
from hvdsafe.model.messages import About, Configure, Connect, Endpoint, Hub
from hvdsafe.options import Options, resolve
from hvdsafe.util import codec

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=6
)


@pytest.mark.parametrize(
    "message",
    [
        Configure(Options(**resolve({"timeout": "auto:off", "ports": "1-2"}, environ={})), About("now"), None),
        Connect("job", (Hub(0, "a", True, Endpoint("key", ("192.0.2.1",), 7, False)), Hub(3, "b", False, None))),
        messages.Probed((Context(0, ContextState.FAULT, StreamState.UNKNOWN, "lost"),)),
        messages.GpuSampled(GpuSample("0000:01:00.0", memory_mib=(1, 2), xids=((79, "off the bus"),)), None),
    ],
)
def test_a_message_arrives_as_it_was_sent(message):
    assert messages.unpack(json.loads(json.dumps(messages.pack(message)))) == message


@given(st.dictionaries(st.sampled_from(list(vars(Evidence()))), json_values, max_size=2))
def test_any_data_is_evidence_or_malformed(data):
    try:
        evidence = codec.decode(Evidence, data)
    except codec.Malformed as error:
        assert "Evidence" in str(error)
    else:
        assert codec.decode(Evidence, codec.encode(evidence)) == evidence
