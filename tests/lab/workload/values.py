"""Converts between the oracle's value tokens and the bytes that a server stores."""

import hashlib
import re

NAMESPACE_PATTERN = re.compile(r"s\d{6}")
# The value of an object that has no field in which to store a token.
PRESENT = "present"
LARGE_PAYLOAD_BYTES = 200_000


def encode_payload(token):
    """Returns `token`, a newline, and bytes that are derived from it. The suffix of `token` selects their size and encoding."""
    digest = hashlib.shake_128(token.encode())
    if token.endswith("-large"):
        body = digest.digest(LARGE_PAYLOAD_BYTES)
    elif token.endswith("-binary"):
        body = b"\xff\x00" + digest.digest(40)
    else:
        body = f'"é☃\\ {digest.hexdigest(8)}'.encode()
    return token.encode() + b"\n" + body


def mark_if_corrupt(token, is_intact):
    """Returns `token`, or a value that no operation wrote if the stored content does not match it."""
    return token if is_intact else f"corrupt:{token}"


def decode_payload(payload):
    token = payload.partition(b"\n")[0][:80].decode(errors="replace")
    return mark_if_corrupt(token, payload == encode_payload(token))


def format_record(namespace, dataset, key, value):
    return {"namespace": namespace, "type": "record", "dataset": dataset, "key": key, "value": value}


def format_container(namespace, dataset):
    return {"namespace": namespace, "type": "container", "dataset": dataset, "value": PRESENT}


def format_catalog_object(kind, name, value):
    return {"namespace": name.partition("-")[0], "type": "catalog", "kind": kind, "name": name, "value": value}
