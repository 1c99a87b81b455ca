import struct

import pytest


def _encode_message(message_type, payload):
    return struct.pack("<HB", len(payload), ord(message_type)) + payload


def _encode_key_value(message_type, key, value):
    return _encode_message(message_type, bytes([len(key)]) + key.encode() + value)


def _encode_ulog(topics, parameters=None, hardware="PX4_FMU_V5"):
    content = b"ULog\x01\x12\x35\x01" + bytes(8)
    content += _encode_key_value("I", f"char[{len(hardware)}] ver_hw", hardware.encode())
    for name, value in (parameters or {}).items():
        type_name, code = ("float", "<f") if isinstance(value, float) else ("int32_t", "<i")
        content += _encode_key_value("P", f"{type_name} {name}", struct.pack(code, value))
    for name, (fields, _, _) in topics.items():
        content += _encode_message("F", f"{name}:uint64_t timestamp;{fields};".encode())
    for index, (name, (_, code, rows)) in enumerate(topics.items()):
        content += _encode_message("A", struct.pack("<BH", 0, index) + name.encode())
        content += b"".join(_encode_message("D", struct.pack(f"<HQ{code}", index, *row)) for row in rows)
    return content


@pytest.fixture
def encode_ulog():
    """A function that writes PX4's format from its specification: {topic: (fields, struct code, rows)}."""
    return _encode_ulog
