"""Damage to bytes and to JSON values. Each function takes a NumPy generator, and leaves its input as it was."""

import json
import math

INTEGERS = [0, 1, -1, 2, 3, 7, 100, 255, 256, 65535, 2**24, 2**31 - 1, 2**31, -(2**31), 2**32 - 1, 2**32, 2**62]
INTEGERS += [2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -1.5, 1e-45, 1e-300, 3e38, 1e300, math.inf, -math.inf, math.nan]
STRINGS = ["", " ", "0", "1", "nan", "a/b", "..", "\0", "é\n", "x" * 3000]
_ODD_VALUES = [*INTEGERS, *FLOATS, *STRINGS, 2**64, 10**400, "\ud800", None, True, False, [], {}, [[]], {"": None}]


def pick(rng, choices):
    """Unlike `rng.choice`, it keeps the item's type."""
    return choices[rng.integers(len(choices))]


def mutate_bytes(rng, contents, head=64):
    """One to four changes. Half of them fall in the first `head` bytes, where a format has its sizes."""
    data = bytearray(contents)
    for _ in range(pick(rng, [1, 1, 1, 2, 4])):
        at = int(rng.integers(min(len(data), head if rng.random() < 0.5 else len(data)) + 1))
        length = pick(rng, [1, 1, 2, 4, 8, 64, 1024])
        match pick(rng, ["flip", "flip", "noise", "integer", "integer", "cut", "delete", "insert", "repeat"]):
            case "flip":
                data[at : at + 1] = bytes(byte ^ 1 << int(rng.integers(8)) for byte in data[at : at + 1])
            case "noise":
                data[at : at + length] = rng.bytes(len(data[at : at + length]))
            case "integer":
                width = pick(rng, [1, 2, 4, 4, 8])
                at -= at % width
                data[at : at + width] = (pick(rng, INTEGERS) % 256**width).to_bytes(width, pick(rng, ["little", "big"]))
            case "cut":
                del data[at:]
            case "delete":
                del data[at : at + length]
            case "insert":
                data[at:at] = rng.bytes(length)
            case "repeat":
                data[at:at] = data[at : at + length]
    return bytes(data)


def mutate_json(rng, value):
    """One change, at any depth: an odd or a nearby value, or an item that is dropped, doubled, renamed or swapped."""
    if isinstance(value, (dict, list)) and value and rng.random() < 0.92:
        return _mutate_container(rng, value)
    if isinstance(value, (int, float)) and abs(value) < 1e300 and rng.random() < 0.4:
        return pick(rng, [value + 1, value - 1, -value, value * 2, value * 1000, float(value), str(value)])
    if isinstance(value, str) and rng.random() < 0.4:
        return mutate_bytes(rng, value.encode(errors="replace")).decode(errors="replace")
    return pick(rng, _ODD_VALUES) if rng.random() < 0.9 else pick(rng, [[value], {"value": value}])


def _mutate_container(rng, container):
    copy = container.copy()
    keys = list(copy) if isinstance(copy, dict) else range(len(copy))
    key, other = pick(rng, keys), pick(rng, keys)
    change = pick(rng, ["enter"] * 9 + ["drop", "add", "swap"])
    if change == "enter":
        copy[key] = mutate_json(rng, copy[key])
    elif change == "drop":
        del copy[key]
    elif change == "swap":
        copy[key], copy[other] = copy[other], copy[key]
    elif isinstance(copy, list):
        copy.insert(other, copy[key])
    else:
        copy[str(mutate_json(rng, key))] = copy.pop(key) if rng.random() < 0.5 else copy[key]
    return copy


def mutated_json_text(rng, value):
    """The JSON of a value with a few changes; now and then no JSON at all, or more than a parser takes."""
    for _ in range(pick(rng, [1, 1, 1, 2, 3])):
        value = mutate_json(rng, value)
    text, chance = json.dumps(value), rng.random()
    if chance < 0.01:
        return pick(rng, ["[" * 100_000, '{"a":' * 100_000, text.replace("1", "1" * 5000, 1)])
    return mutate_bytes(rng, text.encode()).decode(errors="replace") if chance < 0.06 else text
