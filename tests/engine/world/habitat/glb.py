"""Small GLB files, written and read without the code under test."""

import json
import struct

import numpy as np

_CODES = {"f4": 5126, "i2": 5122, "u2": 5123}


def lumpy(rng):
    """A shuffled cube with points on its faces, just under them and deep inside, most of them repeated."""
    corners = [[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)]
    faces = rng.uniform(-1, 1, (120, 3))
    faces[np.arange(120), np.arange(120) % 3] = rng.choice([-1, 1], 120) * (1 - rng.choice([0, 1e-7, 1e-6], 120))
    points = np.concatenate([corners, faces, rng.uniform(-0.9, 0.9, (172, 3))])
    return rng.permutation(np.concatenate([points] * 3)).astype(np.float32)


def glb(primitives, nodes=({"mesh": 0},), edit=None):
    """One mesh, whose positions are interleaved with padding. Its triangles join the vertices in reverse order."""
    binary, views, accessors, parts = b"", [], [], []
    for points in primitives:
        indices = np.arange(len(points), dtype="u2")[::-1]
        for rows, kind in (np.pad(points, [(0, 0), (0, 1)]), "VEC3"), (indices, "SCALAR"):
            stride = {"byteStride": 4 * rows.itemsize} if kind == "VEC3" else {}
            views.append({"buffer": 0, "byteOffset": len(binary), "byteLength": rows.nbytes} | stride)
            code = _CODES[rows.dtype.str[1:]]
            accessors.append({"bufferView": len(views) - 1, "componentType": code, "count": len(rows), "type": kind})
            binary += rows.tobytes() + bytes(-rows.nbytes % 4)
        parts.append({"attributes": {"POSITION": len(views) - 2}, "indices": len(views) - 1, "material": 0})
    head = {"asset": {"version": "2.0"}, "scenes": [{"nodes": [0]}], "nodes": [dict(node) for node in nodes]}
    head |= {"meshes": [{"primitives": parts}], "materials": [{"pbrMetallicRoughness": {}}]}
    head |= {"accessors": accessors, "bufferViews": views, "buffers": [{"byteLength": len(binary)}]}
    if edit:
        edit(head)
    text = json.dumps(head).encode()
    text += b" " * (-len(text) % 4)
    start = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(binary), len(text), b"JSON")
    return start + text + struct.pack("<I4s", len(binary), b"BIN\0") + binary


def head_of(data):
    return json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")])


def arrays_of(data):
    """Each primitive's positions, and its indices or None."""
    head, binary = head_of(data), data[28 + int.from_bytes(data[12:16], "little") :]

    def read(index):
        accessor = head["accessors"][index]
        view = head["bufferViews"][accessor["bufferView"]]
        kind = next(kind for kind, code in _CODES.items() if code == accessor["componentType"])
        return np.frombuffer(binary[view["byteOffset"] :][: view["byteLength"]], kind).reshape(accessor["count"], -1)

    return [
        (read(part["attributes"]["POSITION"])[:, :3], read(part["indices"]).ravel() if "indices" in part else None)
        for mesh in head["meshes"]
        for part in mesh["primitives"]
    ]
