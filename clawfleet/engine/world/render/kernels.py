"""The renderer's inner loops, compiled by Numba. They work on one square tile of the image at a time.

Loops over a tile's rays have no branches and stay in float32, so that they compile to vector instructions.
Vectors are in world axes and relative to the eye. A ray has unit depth, so its parameter is the depth of its hit.
"""

import numpy as np
from numba import njit

from clawfleet.engine.world.render.shapes import BOX, CAPSULE, CYLINDER, PLAIN, PLANKS

F = np.float32
Vector = tuple[F, F, F]

TILE = 16
RAYS = TILE * TILE
ZERO, ONE, TINY = F(0), F(1), F(1e-12)
NEAR, FAR = F(0.01), F(1000)
SHADOW_REACH = F(0.3)  # metres over which a surface darkens towards a neighbouring part

# The columns of the table of parts. EYE is the eye in the part's frame; AXES holds the part's x, y and z in turn.
KIND, PATTERN, NEAREST, BEVEL, ROUNDING, SHADOW, EYE, HALF, COLOR, AXES = 0, 1, 2, 3, 4, 5, 6, 9, 12, 15

_inner = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


@_inner
def _triple(part: np.ndarray, column: int) -> Vector:
    return part[column], part[column + 1], part[column + 2]


@_inner
def _dot(a: Vector, b: Vector) -> F:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@_inner
def _slab(origin: F, direction: F, half: F) -> tuple[F, F]:
    """Where a ray enters and leaves the space between two parallel faces."""
    inverse = ONE / (direction if abs(direction) > TINY else TINY)
    middle, spread = -origin * inverse, half * abs(inverse)
    return middle - spread, middle + spread


@_inner
def _ball(origin: Vector, direction: Vector) -> tuple[F, F]:
    """Where a ray enters and leaves the unit ball. On a miss, both are at its closest approach, in the wrong order."""
    inverse = ONE / (_dot(direction, direction) + TINY)
    middle = -_dot(origin, direction) * inverse
    closest = origin[0] + middle * direction[0], origin[1] + middle * direction[1], origin[2] + middle * direction[2]
    inside = ONE - _dot(closest, closest)
    spread = np.sqrt(inside * inverse) if inside > ZERO else F(-1e-3)
    return middle - spread, middle + spread


@_inner
def _trace(
    part: np.ndarray, index: int, rays: np.ndarray, work: np.ndarray, depth: np.ndarray, hit: np.ndarray
) -> None:
    """Record the part wherever its front is the nearest thing yet."""
    ax, ay, az = _triple(part, AXES), _triple(part, AXES + 3), _triple(part, AXES + 6)
    hx, hy, hz = _triple(part, HALF)
    # Scaled so that the part spans -1 to 1 on each axis; a capsule is scaled evenly, to unit radius.
    sx, sy, sz = ONE / hx, ONE / (hx if part[KIND] == CAPSULE else hy), ONE / hz
    ox, oy, oz = part[EYE] * sx, part[EYE + 1] * sy, part[EYE + 2] * sz
    dx, dy, dz, enter, leave = work[0], work[1], work[2], work[3], work[4]
    for i in range(RAYS):
        ray = rays[i], rays[RAYS + i], rays[2 * RAYS + i]
        dx[i], dy[i], dz[i] = _dot(ax, ray) * sx, _dot(ay, ray) * sy, _dot(az, ray) * sz
    if part[KIND] == BOX:
        for i in range(RAYS):
            x, y, z = _slab(ox, dx[i], ONE), _slab(oy, dy[i], ONE), _slab(oz, dz[i], ONE)
            enter[i], leave[i] = max(x[0], y[0], z[0]), min(x[1], y[1], z[1])
    elif part[KIND] == CYLINDER:
        for i in range(RAYS):
            side, y = _ball((ox, ZERO, oz), (dx[i], ZERO, dz[i])), _slab(oy, dy[i], ONE)
            enter[i], leave[i] = max(side[0], y[0]), min(side[1], y[1])
    else:
        # A capsule is hit where its ball is, once that is slid along the axis to the height of the hit on the tube.
        slide = hy * sy - ONE
        for i in range(RAYS):
            height = oy + _ball((ox, ZERO, oz), (dx[i], ZERO, dz[i]))[0] * dy[i]
            enter[i], leave[i] = _ball((ox, oy - min(max(height, -slide), slide), oz), (dx[i], dy[i], dz[i]))
    for i in range(RAYS):
        nearer = (enter[i] > NEAR) & (enter[i] <= leave[i]) & (enter[i] < depth[i])
        depth[i] = enter[i] if nearer else depth[i]
        hit[i] = index if nearer else hit[i]


@_inner
def _normal(part: np.ndarray, point: Vector) -> Vector:
    """The unit normal. Near an edge it leans over, as if the edge were rounded off."""
    ax, ay, az = _triple(part, AXES), _triple(part, AXES + 3), _triple(part, AXES + 6)
    hx, hy, hz = _triple(part, HALF)
    x, y, z = part[EYE] + _dot(ax, point), part[EYE + 1] + _dot(ay, point), part[EYE + 2] + _dot(az, point)
    bevel = part[BEVEL]
    if part[KIND] == BOX or part[KIND] == CAPSULE:
        x, y, z = _beyond(x, hx - bevel), _beyond(y, hy - bevel), _beyond(z, hz - bevel)
    elif part[KIND] == CYLINDER:
        side = max(np.sqrt((x / hx) * (x / hx) + (z / hz) * (z / hz)) * hx - hx + bevel, ZERO)
        x, z = x / (hx * hx), z / (hz * hz)
        side /= np.sqrt(x * x + z * z + TINY)
        x, y, z = x * side, _beyond(y, hy - bevel), z * side
    else:
        x, y, z = x / (hx * hx), y / (hy * hy), z / (hz * hz)
    scale = ONE / np.sqrt(x * x + y * y + z * z + TINY)
    local = x * scale, y * scale, z * scale
    return _dot((ax[0], ay[0], az[0]), local), _dot((ax[1], ay[1], az[1]), local), _dot((ax[2], ay[2], az[2]), local)


@_inner
def _beyond(x: F, limit: F) -> F:
    return x - min(max(x, -limit), limit)


@_inner
def _joint(x: F, period: F, blur: F) -> tuple[F, F]:
    """The number of the cell that holds x, and the share of a pixel `blur` wide that is covered by a cell's border."""
    cell = np.floor(x / period)
    gap = min(x - cell * period, (cell + ONE) * period - x)
    return cell, min(max(ONE - gap / (F(0.005) + blur), ZERO) * F(0.012) / (F(0.005) + blur), ONE)


@_inner
def _pattern(part: np.ndarray, x: F, y: F, z: F, normal: Vector, blur: F) -> F:
    """The brightness of planks or tiles at a world point, so that the pattern runs on across neighbouring parts."""
    u, v = (x, z) if abs(normal[1]) > F(0.7) else (z, y) if abs(normal[0]) > F(0.7) else (x, y)
    planks = part[PATTERN] == PLANKS
    row, along = _joint(v, F(0.16) if planks else F(0.4), blur)
    column, across = _joint(u + row * F(0.53) if planks else u, F(1.4) if planks else F(0.4), blur)
    grain = row * row * F(0.137) + row * F(0.618) + column * F(0.382)
    grain -= np.floor(grain) + F(0.5)
    return (ONE + grain * (F(0.14) if planks else F(0.05))) * (ONE - F(0.3) * max(along, across))


@_inner
def _shade(part: np.ndarray, index: int, probes: np.ndarray, hit: np.ndarray, shadow: np.ndarray) -> None:
    """Darken by how near the part is to each probe, a point held SHADOW_REACH off the visible surface."""
    ax, ay, az = _triple(part, AXES), _triple(part, AXES + 3), _triple(part, AXES + 6)
    ox, oy, oz = _triple(part, EYE)
    rounding, strength = part[ROUNDING], part[SHADOW]
    hx, hy, hz = part[HALF] - rounding, part[HALF + 1] - rounding, part[HALF + 2] - rounding
    for i in range(RAYS):
        probe = probes[i], probes[RAYS + i], probes[2 * RAYS + i]
        gap = _beyond(ox + _dot(ax, probe), hx), _beyond(oy + _dot(ay, probe), hy), _beyond(oz + _dot(az, probe), hz)
        near = min(max(ONE - (np.sqrt(_dot(gap, gap)) - rounding) * (ONE / SHADOW_REACH), ZERO), ONE)
        shadow[i] = max(shadow[i], strength * near * near if hit[i] != index else ZERO)


@njit(error_model="numpy", cache=True, no_cfunc_wrapper=True, _nrt=False)
def draw_tiles(
    parts: np.ndarray,  # (N, 24), nearest first
    boxes: np.ndarray,  # (6, N): the low and high corners of the space in which each part darkens a probe
    in_rows: np.ndarray,  # (tile rows, N): the part may show in that row of tiles
    in_columns: np.ndarray,  # (tile columns, N)
    lens: np.ndarray,  # (4, 3): the first pixel's ray, its change per column and per row, and the eye
    vectors: np.ndarray,  # scratch (2, 3 * RAYS)
    scratch: np.ndarray,  # (9, RAYS)
    hits: np.ndarray,  # out (tile rows, tile columns, RAYS): the part seen, or -1
    image: np.ndarray,  # out (height, width, 3), in whole tiles; pixels that see nothing are left alone
) -> None:
    rays, probes = vectors[0], vectors[1]
    depth, light, shadow, extent = scratch[5], scratch[6], scratch[7], scratch[8]
    pixel = np.sqrt(_dot(_triple(lens[1], 0), _triple(lens[1], 0)))
    for row in range(len(in_rows)):
        for column in range(len(in_columns)):
            hit = hits[row, column]
            for axis in range(3):
                first, across, down = lens[0, axis], lens[1, axis], lens[2, axis]
                for i in range(RAYS):
                    rays[axis * RAYS + i] = (
                        first + across * F(column * TILE + i % TILE) + down * F(row * TILE + i // TILE)
                    )
            for i in range(RAYS):
                depth[i], hit[i], shadow[i] = FAR, -1, ZERO

            for index in range(len(parts)):
                if in_rows[row, index] & in_columns[column, index]:
                    nearest, uncovered = parts[index, NEAREST], False
                    for i in range(RAYS):
                        uncovered |= depth[i] > nearest
                    if not uncovered:
                        break
                    _trace(parts[index], index, rays, scratch, depth, hit)

            for axis in range(3):
                extent[axis], extent[3 + axis] = FAR, -FAR
            for i in range(RAYS):
                if hit[i] < 0:
                    continue
                part = parts[hit[i]]
                ray = rays[i], rays[RAYS + i], rays[2 * RAYS + i]
                point = ray[0] * depth[i], ray[1] * depth[i], ray[2] * depth[i]
                normal = _normal(part, point)
                facing = abs(_dot(normal, ray))
                light[i] = _light(normal, facing / np.sqrt(_dot(ray, ray)))
                if part[PATTERN] != PLAIN:
                    blur = pixel * depth[i] / np.sqrt(facing + F(0.01))
                    x, y, z = point[0] + lens[3, 0], point[1] + lens[3, 1], point[2] + lens[3, 2]
                    light[i] *= _pattern(part, x, y, z, normal, blur)
                for axis in range(3):
                    probe = point[axis] + SHADOW_REACH * normal[axis]
                    probes[axis * RAYS + i] = probe
                    extent[axis], extent[3 + axis] = min(extent[axis], probe), max(extent[3 + axis], probe)

            for index in range(len(parts)):
                near = True
                for axis in range(3):
                    near &= (boxes[axis, index] < extent[3 + axis]) & (boxes[3 + axis, index] > extent[axis])
                if near:
                    _shade(parts[index], index, probes, hit, shadow)

            for i in range(RAYS):
                if hit[i] >= 0:
                    brightness = light[i] * (ONE - shadow[i])
                    for channel in range(3):
                        value = min(parts[hit[i], COLOR + channel] * brightness, F(255))
                        image[row * TILE + i // TILE, column * TILE + i % TILE, channel] = np.uint8(value)


@_inner
def _light(normal: Vector, facing: F) -> F:
    """Ambient light, three distant lamps and one at the eye. The six faces of an upright box all differ."""
    key = max(_dot(normal, (F(0.42), F(0.84), F(0.34))), ZERO)
    fill = max(_dot(normal, (F(-0.3), F(0.3), F(-0.9))), ZERO)
    bounce = max(_dot(normal, (F(0.3), F(-0.95), ZERO)), ZERO)
    return F(0.5) + F(0.42) * key + F(0.13) * fill + F(0.2) * bounce + F(0.18) * facing
