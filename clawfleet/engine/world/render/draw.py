"""The embedded renderer: it draws a scene on the CPU, by casting a ray for each pixel at the scene's parts.

`draw` culls the parts in NumPy. `_draw_tiles`, which Numba compiles, then works on one square tile of the image at a
time. Its loops over a tile's rays have no branches and stay in float32, so that they compile to vector instructions.
There, vectors are in world axes and relative to the eye, and a ray has unit depth, so its parameter is the depth of its
hit.

All compiled functions must stay in this file, since Numba's cache notices a change only in the file of the outermost
one.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from PIL import Image

from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.scene import BOX, CAPSULE, CYLINDER, ELLIPSOID, PLAIN, PLANKS, Part, Scene, Shapes

F = np.float32
Vector = tuple[F, F, F]

TILE = 16
RAYS = TILE * TILE
WORDS = 3 * TILE // 8  # a line of a tile's pixels is copied eight bytes at a time
ZERO, ONE, TINY = F(0), F(1), F(1e-12)
NEAR, FAR = F(0.01), F(1000)
SKY = F(222), F(232), F(242)
SHADOW_REACH = F(0.3)  # metres over which a surface darkens towards a neighbouring part

# The columns of the table of parts. EYE is the eye in the part's frame; AXES holds the part's x, y and z in turn.
KIND, PATTERN, NEAREST, BEVEL, ROUNDING, SHADOW, EYE, HALF, COLOR, AXES, GROUP = 0, 1, 2, 3, 4, 5, 6, 9, 12, 15, 24

# No checks for division by zero and no reference counts: either would keep a loop from being vectorised.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INNER_OPTIONS: dict[str, Any] = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
_inner: Callable[..., Callable[..., Any]] = njit(**_INNER_OPTIONS)


def draw_scene(scene: Scene, camera: Camera, extra: Iterable[Part] = ()) -> Image.Image:
    """The scene as it was built, with any `extra` parts (given in the world frame).

        draw_scene(scene, Camera(eye=(0, 1.6, 0), target=(0, 1, 3), width=800, height=600)).save("view.png")

    Parts are seen from outside only. For a view from above, leave the ceilings out of the stage.
    """
    return Image.fromarray(draw(Shapes.in_place((*scene.stage, *extra), scene.objects), camera)[0])


class Rendering(NamedTuple):
    image: np.ndarray  # RGB
    groups: np.ndarray  # the group seen in each pixel, or -1 for none. Group 0 is the stage
    depth: np.ndarray | None  # metres along the line of sight, or FAR


def draw(shapes: Shapes, camera: Camera, with_depth: bool = False) -> Rendering:
    matrix, width, height = camera.matrix, camera.width, camera.height
    (right, up, back), eye = matrix[:3, :3].T, matrix[:3, 3]
    pixel = 2 * np.tan(np.radians(camera.fov) / 2) / width
    rows, columns = -(-height // TILE), -(-width // TILE)
    center, edges = shapes.center - eye, shapes.axes * shapes.half[:, None]

    def span(normals: np.ndarray, chosen: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest signed distance of each part's box from planes through the eye."""
        normals = normals / np.linalg.norm(normals, axis=1, keepdims=True)
        middle = normals @ center[chosen].T
        reach = sum(np.abs(normals @ edges[chosen, :, axis].T) for axis in range(3))
        return middle - reach, middle + reach

    # The planes between tiles, facing right and down.
    across = right + np.outer((np.arange(columns + 1) * TILE - width / 2) * pixel, back)
    down = -up + np.outer((np.arange(rows + 1) * TILE - height / 2) * pixel, back)
    least, most = span(np.array([-back, across[0], -across[-1], down[0], -down[-1]]), slice(None))
    chosen = np.flatnonzero((most > -2 * SHADOW_REACH).all(axis=0))  # parts just out of view still cast shadows into it
    chosen = chosen[np.argsort(least[0, chosen], kind="stable")]
    in_rows, in_columns = ((hi[:-1] >= 0) & (lo[1:] <= 0) for lo, hi in (span(down, chosen), span(across, chosen)))

    shapes, center = shapes.only(chosen), center[chosen]
    reach = shapes.reach() + 0.99 * SHADOW_REACH  # leaves out the parts that are flush with a surface
    boxes = np.hstack([center - reach, center + reach]).T
    first = -back - right * pixel * (width - 1) / 2 + up * pixel * (height - 1) / 2
    image = np.empty((rows * TILE, columns * TILE, 3), np.uint8)
    seen = np.empty(image.shape[:2], np.int32)
    depths = np.empty((rows * TILE * with_depth, columns * TILE), np.float32)
    pixels = _scratch((3 * RAYS,), np.uint8)
    _draw_tiles(
        np.ascontiguousarray(_part_table(shapes, center, least[0, chosen]), np.float32),
        np.ascontiguousarray(boxes, np.float32),
        np.ascontiguousarray(in_rows),
        np.ascontiguousarray(in_columns & (most[0, chosen] > 0)),
        np.concatenate([first, right * pixel, -up * pixel, eye], dtype=np.float32),
        _scratch((3, 3 * RAYS), np.float32),
        _scratch((8, RAYS), np.float32),
        np.zeros((2, len(chosen)), np.int32),
        _scratch((RAYS,), np.int32),
        pixels,
        pixels.view(np.uint64),
        seen.reshape(-1, columns, TILE),
        image.reshape(rows * TILE, columns, -1).view(np.uint64),
        depths.reshape(len(depths), columns, TILE),
    )
    return Rendering(image[:height, :width], seen[:height, :width], depths[:height, :width] if with_depth else None)


def _scratch(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector of them straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _part_table(shapes: Shapes, center: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """One row for each part, in the columns `KIND` to `GROUP`."""
    kind, (thinnest, middle, _) = shapes.kind, np.sort(shapes.half, axis=1).T
    # The stage keeps sharp edges, or the seams between its boxes would show.
    bevel = np.where(kind == CAPSULE, thinnest, np.minimum(np.where(shapes.group == 0, 0.0005, 0.025), thinnest))
    rounding = np.where((kind == BOX) | ((kind == CYLINDER) & (shapes.half[:, 1] == thinnest)), 0.0, thinnest)
    shadow = np.where(shapes.group == 0, 0.32, 0.5) * np.minimum(middle / 0.15, 1)  # a chair's leg hides little light
    eye = np.einsum("nij,ni->nj", shapes.axes, -center)
    axes = shapes.axes.swapaxes(1, 2).reshape(-1, 9)
    return np.column_stack(
        [kind, shapes.pattern, nearest, bevel, rounding, shadow, eye, shapes.half, shapes.color, axes, shapes.group]
    )


@_inner
def _triple(part: np.ndarray, column: int) -> Vector:
    return part[column], part[column + 1], part[column + 2]


@_inner
def _vector(vectors: np.ndarray, i: int) -> Vector:
    return vectors[i], vectors[RAYS + i], vectors[2 * RAYS + i]


@_inner
def _beyond(x: F, limit: F) -> F:
    return x - min(max(x, -limit), limit)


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
def _sphere(origin: Vector, direction: Vector) -> tuple[F, F]:
    """Where a ray enters and leaves the unit ball. On a miss, both are at its closest approach, in the wrong order."""
    inverse = ONE / (_dot(direction, direction) + TINY)
    middle = -_dot(origin, direction) * inverse
    closest = origin[0] + middle * direction[0], origin[1] + middle * direction[1], origin[2] + middle * direction[2]
    inside = ONE - _dot(closest, closest)
    spread = np.sqrt(inside * inverse) if inside > ZERO else F(-1e-3)
    return middle - spread, middle + spread


@_inner
def _tile_slab(part: np.ndarray, axis: int, middle: Vector, lens: np.ndarray) -> tuple[F, F]:
    """The earliest entry and the latest exit of a tile's rays between two opposite faces of the part's box."""
    normal, origin, half = _triple(part, AXES + 3 * axis), part[EYE + axis], part[HALF + axis]
    spread = (abs(_dot(normal, _triple(lens, 3))) + abs(_dot(normal, _triple(lens, 6)))) * F(TILE / 2)
    closing = _dot(normal, middle) if origin < ZERO else -_dot(normal, middle)
    quickest, slowest, gap = closing + spread, closing - spread, abs(origin)
    enter = (gap - half) / max(quickest, TINY) if gap > half else ZERO
    if slowest > ZERO:
        return enter, (gap + half) / slowest
    return enter, FAR if quickest >= ZERO else (gap - half) / quickest


@_inner
def _trace(
    part: np.ndarray, index: int, rays: np.ndarray, work: np.ndarray, depth: np.ndarray, hit: np.ndarray
) -> bool:
    """Records the part at each ray where it is the nearest hit so far. Returns whether there is such a ray."""
    ax, ay, az = _triple(part, AXES), _triple(part, AXES + 3), _triple(part, AXES + 6)
    hx, hy, hz = _triple(part, HALF)
    # Scaled so that the part spans -1 to 1 on each axis; a capsule is scaled evenly, to unit radius.
    sx, sy, sz = ONE / hx, ONE / (hx if part[KIND] == CAPSULE else hy), ONE / hz
    ox, oy, oz = part[EYE] * sx, part[EYE + 1] * sy, part[EYE + 2] * sz
    dx, dy, dz, enter, leave = work[0], work[1], work[2], work[3], work[4]
    for i in range(RAYS):
        ray = _vector(rays, i)
        dx[i], dy[i], dz[i] = _dot(ax, ray) * sx, _dot(ay, ray) * sy, _dot(az, ray) * sz
    if part[KIND] == BOX:
        for i in range(RAYS):
            x, y, z = _slab(ox, dx[i], ONE), _slab(oy, dy[i], ONE), _slab(oz, dz[i], ONE)
            enter[i], leave[i] = max(x[0], y[0], z[0]), min(x[1], y[1], z[1])
    elif part[KIND] == CYLINDER:
        for i in range(RAYS):
            side, y = _sphere((ox, ZERO, oz), (dx[i], ZERO, dz[i])), _slab(oy, dy[i], ONE)
            enter[i], leave[i] = max(side[0], y[0]), min(side[1], y[1])
    else:
        # A capsule is hit where its ball is, once that is slid along the axis to the height of the hit on the tube.
        slide = hy * sy - ONE
        for i in range(RAYS):
            height = oy + _sphere((ox, ZERO, oz), (dx[i], ZERO, dz[i]))[0] * dy[i]
            enter[i], leave[i] = _sphere((ox, oy - min(max(height, -slide), slide), oz), (dx[i], dy[i], dz[i]))
    anywhere = False
    for i in range(RAYS):
        nearer = (enter[i] > NEAR) & (enter[i] <= leave[i]) & (enter[i] < depth[i])
        depth[i] = enter[i] if nearer else depth[i]
        hit[i] = index if nearer else hit[i]
        anywhere |= nearer
    return anywhere


@_inner
def _find_normals(part: np.ndarray, index: int, points: np.ndarray, hit: np.ndarray, normals: np.ndarray) -> None:
    """Find the unit normal wherever the part is seen. Near an edge it leans over, as if the edge were rounded off."""
    ax, ay, az = _triple(part, AXES), _triple(part, AXES + 3), _triple(part, AXES + 6)
    ox, oy, oz = _triple(part, EYE)
    hx, hy, hz = _triple(part, HALF)
    bevel, tube = part[BEVEL], part[KIND] == CYLINDER
    ball = part[KIND] == ELLIPSOID
    wx, wy, wz = ONE / (hx * hx), ONE / (hy * hy), ONE / (hz * hz)
    for i in range(RAYS):
        point = _vector(points, i)
        x, y, z = ox + _dot(ax, point), oy + _dot(ay, point), oz + _dot(az, point)
        gx, gz = x * wx, z * wz
        side = max((np.sqrt(x * gx + z * gz) - ONE) * hx + bevel, ZERO) / np.sqrt(gx * gx + gz * gz + TINY)
        local = (
            gx if ball else gx * side if tube else _beyond(x, hx - bevel),
            y * wy if ball else _beyond(y, hy - bevel),
            gz if ball else gz * side if tube else _beyond(z, hz - bevel),
        )
        scale, mine = ONE / np.sqrt(_dot(local, local) + TINY), hit[i] == index
        old = _vector(normals, i)
        normals[i] = _dot((ax[0], ay[0], az[0]), local) * scale if mine else old[0]
        normals[RAYS + i] = _dot((ax[1], ay[1], az[1]), local) * scale if mine else old[1]
        normals[2 * RAYS + i] = _dot((ax[2], ay[2], az[2]), local) * scale if mine else old[2]


@_inner
def _illuminate(points: np.ndarray, normals: np.ndarray, light: np.ndarray) -> None:
    """Ambient light, three distant lamps and one at the eye. The six faces of an upright box all differ."""
    for i in range(RAYS):
        point, normal = _vector(points, i), _vector(normals, i)
        key = max(_dot(normal, (F(0.42), F(0.84), F(0.34))), ZERO)
        fill = max(_dot(normal, (F(-0.3), F(0.3), F(-0.9))), ZERO)
        bounce = max(_dot(normal, (F(0.3), F(-0.95), ZERO)), ZERO)
        facing = abs(_dot(normal, point)) / np.sqrt(_dot(point, point))
        light[i] = F(0.56) + F(0.38) * key + F(0.13) * fill + F(0.2) * bounce + F(0.18) * facing


@_inner
def _grout(x: F, period: F, blur: F) -> tuple[F, F]:
    """The index of the plank or tile that holds x, and the share of a pixel, `blur` wide, that a joint covers."""
    cell = np.floor(x * (ONE / period))
    gap, sharpness = min(x - cell * period, (cell + ONE) * period - x), ONE / (F(0.005) + blur)
    return cell, min(max(ONE - gap * sharpness, ZERO) * F(0.012) * sharpness, ONE)


@_inner
def _pattern(
    planks: bool,
    index: int,
    lens: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    hit: np.ndarray,
    light: np.ndarray,
) -> None:
    """Lay planks or tiles in world coordinates, so that they run on across neighbouring parts."""
    width, length, stagger, mottle = (F(0.16), F(1.4), F(0.53), F(0.14)) if planks else (F(0.4), F(0.4), ZERO, F(0.05))
    eye, pixel = _triple(lens, 9), np.sqrt(_dot(_triple(lens, 3), _triple(lens, 3)))
    for i in range(RAYS):
        point, normal = _vector(points, i), _vector(normals, i)
        x, y, z = point[0] + eye[0], point[1] + eye[1], point[2] + eye[2]
        u, v = z if abs(normal[0]) > F(0.7) else x, z if abs(normal[1]) > F(0.7) else y
        distance = np.sqrt(_dot(point, point))
        blur = pixel * distance * np.sqrt(distance / (abs(_dot(normal, point)) + F(0.01)))
        row, along = _grout(v, width, blur)
        column, across = _grout(u + row * stagger, length, blur)
        grain = row * row * F(0.137) + row * F(0.618) + column * F(0.382)
        tone = (ONE + (grain - np.floor(grain) - F(0.5)) * mottle) * (ONE - F(0.3) * max(along, across))
        light[i] *= tone if hit[i] == index else ONE


@_inner
def _occlude(part: np.ndarray, index: int, probes: np.ndarray, hit: np.ndarray, shadow: np.ndarray) -> None:
    """Ambient occlusion: darkens by how near the part is to each probe, a point SHADOW_REACH off the surface."""
    ax, ay, az = _triple(part, AXES), _triple(part, AXES + 3), _triple(part, AXES + 6)
    ox, oy, oz = _triple(part, EYE)
    rounding, strength = part[ROUNDING], part[SHADOW]
    hx, hy, hz = part[HALF] - rounding, part[HALF + 1] - rounding, part[HALF + 2] - rounding
    for i in range(RAYS):
        probe = _vector(probes, i)
        gap = _beyond(ox + _dot(ax, probe), hx), _beyond(oy + _dot(ay, probe), hy), _beyond(oz + _dot(az, probe), hz)
        near = min(max(ONE - (np.sqrt(_dot(gap, gap)) - rounding) * (ONE / SHADOW_REACH), ZERO), ONE)
        shadow[i] = max(shadow[i], strength * near * near if hit[i] != np.int32(index) else ZERO)


@_inner
def _max_depth(depth: np.ndarray) -> F:
    """The greatest depth, rounded up to a millimetre, since a maximum of integers vectorises."""
    most = np.int32(0)
    for i in range(RAYS):
        most = max(most, np.int32(depth[i] * F(1000)))
    return F(most + 1) * F(0.001)


@_inner
def _tile_extent(points: np.ndarray, axis: int) -> tuple[F, F]:
    """The least and greatest coordinate of a tile's points, rounded outwards to millimetres."""
    low, high = np.int32(1e9), np.int32(-1e9)
    for i in range(RAYS):
        value = np.int32(points[axis * RAYS + i] * F(1000))
        low, high = min(low, value), max(high, value)
    return F(low - 1) * F(0.001), F(high + 1) * F(0.001)


@_inner
def _paint(part: np.ndarray, index: int, hit: np.ndarray, light: np.ndarray, work: np.ndarray) -> None:
    """Wherever the part is seen, write its lit red, green and blue, and its group, to the first four rows."""
    (r, g, b), number = _triple(part, COLOR), part[GROUP]
    red, green, blue, group = work[0], work[1], work[2], work[3]
    for i in range(RAYS):
        mine, brightness = hit[i] == index, light[i]
        red[i] = r * brightness if mine else red[i]
        green[i] = g * brightness if mine else green[i]
        blue[i] = b * brightness if mine else blue[i]
        group[i] = number if mine else group[i]


@_inner
def _byte(value: F) -> np.uint8:
    return np.uint8(min(value, F(255)))


@njit(cache=True, **_OPTIONS)
def _draw_tiles(
    parts: np.ndarray,  # (N, 25), nearest first
    boxes: np.ndarray,  # (6, N): the low and high corners of the space in which each part darkens a probe
    in_rows: np.ndarray,  # (tile rows, N): the part may show in that row of tiles
    in_columns: np.ndarray,  # (tile columns, N)
    lens: np.ndarray,  # (12,): the first pixel's ray, its change per column and per row, and the eye
    vectors: np.ndarray,  # scratch (3, 3 * RAYS), each row all x, then all y, then all z
    scalars: np.ndarray,  # scratch (8, RAYS), of which `_trace` takes five
    lists: np.ndarray,  # scratch (2, N)
    hit: np.ndarray,  # scratch (RAYS,)
    pixels: np.ndarray,  # scratch (3 * RAYS,)
    words: np.ndarray,  # the same memory as (TILE * WORDS,)
    seen: np.ndarray,  # out (height, tile columns, TILE): the group in each pixel, or -1
    image: np.ndarray,  # out (height, tile columns, WORDS)
    depths: np.ndarray,  # out (height, tile columns, TILE), or empty if no depth is wanted
) -> None:
    rays, normals, points = vectors[0], vectors[1], vectors[2]
    depth, light, shadow = scalars[5], scalars[6], scalars[7]
    chosen, near = lists[0], lists[1]
    for row in range(len(in_rows)):
        for column in range(len(in_columns)):
            top, left = row * TILE, column * TILE
            for axis in range(3):
                across, down = lens[3 + axis], lens[6 + axis]
                first = lens[axis] + across * F(left) + down * F(top)
                for i in range(RAYS):
                    rays[axis * RAYS + i] = first + across * F(np.int32(i % TILE)) + down * F(np.int32(i // TILE))
            for i in range(RAYS):
                depth[i], hit[i], shadow[i] = FAR, -1, ZERO

            count, farthest, start, end = 0, FAR, _vector(rays, 0), _vector(rays, RAYS - 1)
            middle = (start[0] + end[0]) * F(0.5), (start[1] + end[1]) * F(0.5), (start[2] + end[2]) * F(0.5)
            for index in range(len(parts)):
                if in_rows[row, index] & in_columns[column, index]:
                    if parts[index, NEAREST] >= farthest:
                        break
                    part = parts[index]
                    x, y, z = (
                        _tile_slab(part, 0, middle, lens),
                        _tile_slab(part, 1, middle, lens),
                        _tile_slab(part, 2, middle, lens),
                    )
                    if max(x[0], y[0], z[0]) > min(x[1], y[1], z[1], farthest):
                        continue
                    chosen[count] = index
                    if _trace(part, index, rays, scalars, depth, hit):
                        count, farthest = count + 1, _max_depth(depth)

            for axis in range(3):
                for i in range(RAYS):
                    points[axis * RAYS + i] = rays[axis * RAYS + i] * depth[i]
            for k in range(count):
                _find_normals(parts[chosen[k]], chosen[k], points, hit, normals)
            _illuminate(points, normals, light)
            for k in range(count):
                pattern = parts[chosen[k], PATTERN]
                if pattern != PLAIN:
                    _pattern(pattern == PLANKS, chosen[k], lens, points, normals, hit, light)

            for i in range(3 * RAYS):
                points[i] += SHADOW_REACH * normals[i]
            x, y, z = _tile_extent(points, 0), _tile_extent(points, 1), _tile_extent(points, 2)
            for index in range(len(parts)):
                inside = (boxes[0, index] < x[1]) & (boxes[1, index] < y[1]) & (boxes[2, index] < z[1])
                near[index] = inside & (boxes[3, index] > x[0]) & (boxes[4, index] > y[0]) & (boxes[5, index] > z[0])
            for index in range(len(parts)):
                if near[index] and not (count == 1 and chosen[0] == index):  # a part never darkens itself
                    _occlude(parts[index], index, points, hit, shadow)

            for i in range(RAYS):  # floors take the full shadow, and walls half
                light[i] *= ONE - shadow[i] * F(0.5) * (ONE + abs(normals[RAYS + i]))

            red, green, blue, group = scalars[0], scalars[1], scalars[2], scalars[3]
            for i in range(RAYS):
                red[i], green[i], blue[i], group[i] = SKY[0], SKY[1], SKY[2], -ONE
            for k in range(count):
                _paint(parts[chosen[k]], chosen[k], hit, light, scalars)
            for i in range(RAYS):
                pixels[3 * i], pixels[3 * i + 1], pixels[3 * i + 2] = _byte(red[i]), _byte(green[i]), _byte(blue[i])
            for line in range(TILE):
                colors, groups = image[top + line, column], seen[top + line, column]
                for i in range(WORDS):
                    colors[i] = words[WORDS * line + i]
                for i in range(TILE):
                    groups[i] = np.int32(group[TILE * line + i])
            for line in range(TILE if len(depths) else 0):
                for i in range(TILE):
                    depths[top + line, column, i] = depth[TILE * line + i]
