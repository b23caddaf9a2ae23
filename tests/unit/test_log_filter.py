from hypothesis import given
from hypothesis import strategies as st

from hvdsafe.retry.log_filter import LogFilter

TOKEN = "0123456789abcdef"
START = f"hvdsafe retry {TOKEN}"
LOG = f'a\n 5%\r{START} saved 1a\nhvdsafe retry old {{}}\n{START} {{"cause": "stuck"}}\nb h'.encode()


@given(st.sets(st.integers(1, len(LOG) - 1)))
def test_no_line_of_the_protocol_is_left_wherever_the_output_is_cut(cuts):
    log_filter, edges = LogFilter(TOKEN), [0, *sorted(cuts), len(LOG)]
    results = [log_filter.feed(LOG[start:end]) for start, end in zip(edges, edges[1:])]
    assert b"".join(text for text, _ in results) + log_filter.held == b"a\n 5%\rhvdsafe retry old {}\nb h"
    assert [message for _, messages in results for message in messages] == ["saved 1a", '{"cause": "stuck"}']
