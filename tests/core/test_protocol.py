"""The protocol id follows the message types."""

from dataclasses import make_dataclass

import pytest

from instep_core import messages
from instep_core.errors import ConfigError
from instep_core.protocol import PROTOCOL_ID, check_protocol, protocol_id


@pytest.mark.parametrize("fields", [[("id", str), ("why", str)], [("id", int)], [("job", str)]])
def test_a_changed_message_is_another_protocol(monkeypatch, fields):
    def with_cancel(fields):
        kind = make_dataclass("Cancel", fields)
        kind.__module__ = messages.__name__
        monkeypatch.setattr(messages, "Cancel", kind)
        return protocol_id()

    check_protocol(with_cancel([("id", str)]))
    with pytest.raises(ConfigError, match=f"speaks protocol {PROTOCOL_ID}"):
        check_protocol(with_cancel(fields))
