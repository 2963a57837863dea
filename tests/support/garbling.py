"""Damages a file in the ways that trip a parser."""

_INSERTS = [b"9" * 30, b"0", b"-1", b"\xff\xfe", b"\n", b"\0", b" ", b"nan", b"[", b"#", b"1e999"]


def garbled(data, draw, count):
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(draw.randint(1, 6)):
            at, source = draw.randrange(len(copy)), draw.randrange(len(data))
            patch = draw.choice([*_INSERTS, b"", data[source : source + draw.randint(1, 80)]])
            copy[at : at + draw.choice([0, 1, 3, 40])] = patch
        yield bytes(copy)
