"""Drawing a scene from a camera, on the CPU, by casting rays at its parts."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.render.kernels import RAYS, SHADOW_REACH, TILE, draw_tiles
from clawfleet.engine.world.scene import BOX, CAPSULE, CYLINDER, Part, Scene, Shapes


def draw_scene(scene: Scene, camera: Camera, extra: Iterable[Part] = ()) -> Image.Image:
    """The scene as it was built, with any `extra` parts (given in the world frame).

        draw_scene(scene, Camera(eye=(0, 1.6, 0), target=(0, 1, 3), width=800, height=600)).save("view.png")

    Parts are seen from outside only. For a view from above, leave the ceilings out of the stage.
    """
    groups = [(*scene.stage, *extra), *(thing.parts for thing in scene.objects)]
    shapes = Shapes.of([[part for part in group if part.visible] for group in groups])
    positions = np.array([(0.0, 0.0, 0.0), *(thing.position for thing in scene.objects)])
    rotations = np.array([np.eye(3), *(thing.rotation for thing in scene.objects)])
    return Image.fromarray(draw(shapes.placed(positions, rotations), camera)[0])


def draw(shapes: Shapes, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """The RGB image, and the group seen in each pixel (-1 for none). Group 0 is the stage."""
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
    pixels = _scratch((3 * RAYS,), np.uint8)
    draw_tiles(
        np.ascontiguousarray(_table(shapes, center, least[0, chosen]), np.float32),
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
    )
    return image[:height, :width], seen[:height, :width]


def _scratch(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector of them straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _table(shapes: Shapes, center: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """One row for each part, in the columns that the kernels name."""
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
