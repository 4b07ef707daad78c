"""Seeded changes to an input: to its structure if it is JSON or a stored record, and otherwise to its bytes."""

import json

import msgpack

_WORDS = (
    *(b"{", b"}", b"[", b"]", b"(", b")", b'"', b"'", b",", b":", b": ", b"- ", b"\n", b"\n---\n", b"  ", b"\t", b"\\"),
    *(b"&a ", b"*a", b"<<: ", b"!!binary ", b"? ", b"|", b">", b"#", b"%", b"@", b"/", b".", b".?", b"!", b"-", b"="),
    *(b"\0", b"\xff", b"\x1b", "é\u2028\U0001f600".encode(), "٣".encode(), b"\\ud800", b"\xef\xbb\xbf", b"null"),
    *(b"0", b"1e999", b"9223372036854775808", b".inf", b".nan", b"0x", b"2024-02-30", b"Ki", b" in ", b" && ", b"u"),
)
_VALUES = (
    *(None, True, False, "", "0", "-1", "x" * 300, "a/b", "\0", "é", "1e400", "9Ei", "100%", "All", "Exists", "{}"),
    *(0, 1, -1, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e300, [], {}, [None], [[]], [{}], [""], {"": ""}),
)
_RECORD_HEADER = b"\n\x92\x01"


def mutate(random, data, others):
    """Return `data` with a few random changes, some of which copy parts from one of `others`."""
    other = random.choice(others)
    for _ in range(random.choice((1, 1, 2, 4))):
        changed = _mutate_structure(random, data, other) if random.random() < 0.85 else None
        data = _mutate_bytes(random, data, other) if changed is None else changed
    return data


def _mutate_bytes(random, data, other):
    start = random.randint(0, len(data))
    end = start + random.choice((0, 0, 1, 1, 4, 30))
    at = random.randint(0, len(other))
    replacements = (
        b"",
        random.randbytes(1),
        other[at : at + random.randint(1, 40)],
        data[start:end] * random.choice((2, 300)),
    )
    return data[:start] + random.choice((*replacements, *random.sample(_WORDS, 3))) + data[end:]


def _mutate_structure(random, data, other):
    try:
        tree, write = _read(data)
        locations = list(_locations(root := [tree]))
        container, key = random.choice(locations)
        _change(random, container, key, _read(other)[0])
        return write(root[0])
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return None


def _read(data):
    """The decoded input, and a function that encodes a changed version in the same way."""
    key, header, body = data.partition(_RECORD_HEADER)
    if header:
        return msgpack.unpackb(body), lambda tree: key + header + msgpack.packb(tree)
    return json.loads(data), lambda tree: json.dumps(tree).encode()


def _locations(container):
    """Yield (container, key) for every value in a tree of dicts and lists."""
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _locations(container[key])


def _change(random, container, key, donor):
    """Delete, alter or replace one value, perhaps with one from the `donor` tree."""
    value, (donor_container, name), choice = container[key], random.choice(list(_locations([donor]))), random.random()
    if choice < 0.15:
        del container[key]
    elif choice < 0.35 and isinstance(value, str):
        container[key] = _mutate_bytes(random, value.encode(), str(donor_container[name]).encode()).decode(
            errors="replace"
        )
    elif choice < 0.35 and isinstance(value, list):
        container[key] = value * random.choice((2, 70))
    elif choice < 0.45 and isinstance(value, dict):
        value[str(name)] = donor_container[name]
    else:
        container[key] = donor_container[name] if choice < 0.6 else random.choice(_VALUES)
