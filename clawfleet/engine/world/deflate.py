"""A zlib stream (RFC 1950, 1951) whose only matches repeat the last byte, as zlib's `Z_RLE` gives, but quicker.

The stream is one block, written as tokens. A token is a byte, the block's end, a run, or a field of the block's header.
"""

import zlib

import numpy as np
from numba import njit

END = 256  # a run of n bytes is the token END + n
LONGEST_RUN = 258
SYMBOLS, LONGEST_CODE = 286, 15

# For each token up to the longest run: its Huffman symbol, and the value and width of the bits that follow that.
_WIDTHS = np.array([0] * 4 + [width for width in range(6) for _ in range(4)] + [0])
_SHORTEST = np.array([*(3 + np.cumsum([0, *2 ** _WIDTHS[:-2]])), LONGEST_RUN])
_RUNS = np.arange(1, LONGEST_RUN + 1).clip(3)
_KINDS = np.searchsorted(_SHORTEST, _RUNS, side="right") - 1
_SYMBOL = np.concatenate([np.arange(END + 1), END + 1 + _KINDS])
_EXTRA = np.pad(_RUNS - _SHORTEST[_KINDS], (END + 1, 0))
_EXTRA_WIDTH = np.pad(_WIDTHS[_KINDS] + 1, (END + 1, 0))  # the last bit, 0, is the code of distance 1

# (value, width). The last block, with codes of its own: 286 symbols and 2 distances, whose lengths take 4 bits each.
_OPENING = np.array([(1, 1), (2, 2), (SYMBOLS - 257, 5), (1, 5), (15, 4), *[(0, 3)] * 3, *[(4, 3)] * 16])
_NIBBLES = np.array([int(f"{n:04b}"[::-1], 2) for n in range(16)])  # codes are sent from their highest bit


def compress(data: np.ndarray) -> bytes:
    """Of a flat array of bytes that is not empty."""
    fields = len(_OPENING) + SYMBOLS + 2
    tokens, counts = np.empty(fields + len(data) + 1, np.uint16), np.zeros(len(_SYMBOL), np.int64)
    tokens[:fields] = len(_SYMBOL) + np.arange(fields)
    total = fields + _tokenise(data, tokens[fields:], counts)

    weights, codes = np.bincount(_SYMBOL, counts), np.empty(SYMBOLS, np.int64)
    floor = 1 + total / 2**LONGEST_CODE
    while (lengths := _code_lengths(np.maximum(weights, floor))).max() > LONGEST_CODE:
        floor *= 2
    _assign_codes(lengths, codes)

    values = [codes[_SYMBOL] | _EXTRA << lengths[_SYMBOL], _OPENING[:, 0], _NIBBLES[lengths], _NIBBLES[[1, 1]]]
    widths = [lengths[_SYMBOL] + _EXTRA_WIDTH, _OPENING[:, 1], np.full(SYMBOLS + 2, 4)]
    words = np.empty(total + 1, "<u4")
    size = _write(tokens[:total], np.concatenate(values), np.concatenate(widths), words)
    return b"\x78\x01" + words.view(np.uint8)[:size].tobytes() + zlib.adler32(data.data).to_bytes(4, "big")


@njit(cache=True)
def _tokenise(data: np.ndarray, tokens: np.ndarray, counts: np.ndarray) -> int:
    # Indices are unsigned, or Numba would test each for a sign.
    size, one, two = np.uint64(len(data)), np.uint64(1), np.uint64(2)
    at = total = np.uint64(0)
    while at < size:
        byte = data[at]
        tokens[total] = byte
        counts[byte] += 1
        at, total = at + one, total + one
        while at + two < size and (data[at] ^ byte) | (data[at + one] ^ byte) | (data[at + two] ^ byte) == 0:
            run, limit = np.uint64(3), min(np.uint64(LONGEST_RUN), size - at)
            while run < limit and data[at + run] == byte:
                run += one
            tokens[total] = np.uint64(END) + run
            counts[np.uint64(END) + run] += 1
            at, total = at + run, total + one
    tokens[total] = END
    return int(total + one)


def _code_lengths(weights: np.ndarray) -> np.ndarray:
    order, depths = np.argsort(weights, kind="stable"), np.zeros(2 * SYMBOLS - 1, np.int64)
    _build_tree(np.concatenate([weights[order], np.full(SYMBOLS - 1, np.inf)]), depths)
    lengths = np.empty(SYMBOLS, np.int64)
    lengths[order] = depths[:SYMBOLS]
    return lengths


@njit(cache=True)
def _build_tree(weights: np.ndarray, depths: np.ndarray) -> None:
    """Huffman's. The leaves come first, from the lightest, and joining them gives branches in the same order."""
    leaf, branch = 0, SYMBOLS
    for parent in range(SYMBOLS, len(depths)):
        total = 0.0
        for _ in range(2):
            child = leaf if leaf < SYMBOLS and weights[leaf] <= weights[branch] else branch
            leaf, branch = leaf + (child < SYMBOLS), branch + (child >= SYMBOLS)
            total += weights[child]
            depths[child] = parent
        weights[parent] = total
    for node in range(len(depths) - 2, -1, -1):  # each holds its parent until here
        depths[node] = depths[depths[node]] + 1


@njit(cache=True)
def _assign_codes(lengths: np.ndarray, codes: np.ndarray) -> None:
    """In order of length and then of symbol, each with its bits reversed."""
    code = 0
    for length in range(1, LONGEST_CODE + 1):
        code *= 2
        for symbol in range(SYMBOLS):
            if lengths[symbol] == length:
                codes[symbol] = 0
                for bit in range(length):
                    codes[symbol] = codes[symbol] << 1 | (code >> bit & 1)
                code += 1


@njit(cache=True)
def _write(tokens: np.ndarray, values: np.ndarray, widths: np.ndarray, words: np.ndarray) -> int:
    """Returns the number of bytes."""
    pending = filled = at = 0
    for token in tokens:
        pending |= values[token] << filled
        filled += widths[token]
        words[np.uint64(at)] = pending
        at, pending, filled = at + (filled >> 5), pending >> (filled & 32), filled & 31
    words[at] = pending
    return 4 * at + (filled + 7) // 8
