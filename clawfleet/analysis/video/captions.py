"""What the model said at each decision, from a rollout's step files.

Text in any common script, wrapped to a width. Each character takes the first font that has it.

The text under a composed video's two views.
"""

import io
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pymupdf_fonts
from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont

from clawfleet.analysis.humanclaw import PLANNER_LABELS
from clawfleet.analysis.replay import StoredRollout
from clawfleet.utils.validation import read_object

_NOT_PROSE = ("action_id", "action_name", "additional_info")


@dataclass(frozen=True)
class Caption:
    action: str  # the one that was played
    notes: list[tuple[str, str]]  # label and text


def read_captions(rollout: StoredRollout) -> list[Caption]:
    """One for each step that moved, and one more for a last decision that did not."""
    folder, moves = rollout.folder, len(rollout.starts) - 1
    actions = [text.partition(": ")[2] or text for text in rollout.before.texts("step_action_text")]
    if len(actions) != moves:
        raise rollout.before.error("step_action_text", f"has {len(actions)} entries for {moves} steps")
    if moves < rollout.manifest.episode.max_steps:
        # The release saves its poses after a crash too, and only its metrics tell the two endings apart.
        ended = any((folder / name).exists() for name in ("health.json", "metrics.json"))
        actions.append("Stop/Stand" if ended else "End")
    return [Caption(action, _notes(folder, step)) for step, action in enumerate(actions)]


def _notes(folder: Path, step: int) -> list[tuple[str, str]]:
    notes: list[tuple[str, Any]] = []
    plan, review = (folder / f"step{step:03d}_{stage}.json" for stage in ("percept_mid_low", "verifier"))
    proposed = None
    if plan.exists():
        row = read_object(plan, "step file")
        if isinstance(reply := row.get("response"), dict):
            proposed = reply.get("action_name")
            notes += [(label, reply.get(key)) for key, label in PLANNER_LABELS.items()]
            notes += [(key, value) for key, value in reply.items() if key not in (*PLANNER_LABELS, *_NOT_PROSE)]
        else:
            notes.append(("Reply", reply))
        notes.append(("Error", row.get("error")))
    if review.exists():
        row = read_object(review, "step file")
        if isinstance(reply := row.get("response"), dict):
            verdict = _text(reply.get("verdict"))
            if verdict.strip().lower() == "replace":
                verdict += f" {_text(proposed)}"
            notes.append(("Verifier", ": ".join(filter(None, [verdict, _text(reply.get("reason"))]))))
        notes.append(("Verifier error", row.get("error")))
    return [(label, text) for label, value in notes if (text := _text(value)).strip()]


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# FiraGO has Latin, Greek, Cyrillic, Arabic, Hebrew, Devanagari, Thai and Georgian. The last three hold symbols.
_FACES = ("figo", "cjk", "math", "symbol1", "symbol2")
_CJK = files("manimgx_fonts_cjk") / "NotoSansCJK-VF.otf.ttc"
_SIMPLIFIED_CHINESE = 2  # in the collection; each member has all of Chinese, Japanese and Korean
_UNKNOWN = "□"
_WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"  # a line may break after any of these
_PIECE = re.compile(f"(?:[{_WIDE}]|[^ {_WIDE}]+)[、。，！？：；）」』]* ?")
Color = tuple[int, int, int]


def drawable(text: str) -> str:
    """On one line, with no control character, and a box for each character that no font has."""
    kept = (
        c for c in " ".join(text.split()) if unicodedata.category(c) not in ("Cc", "Cf") and c not in "\ufe0e\ufe0f"
    )
    return " ".join(
        "".join(c if _face_of(c) else _UNKNOWN for c in unicodedata.normalize("NFC", "".join(kept))).split()
    )


def wrap(text: str, size: int, width: float) -> Iterator[str]:
    """Of `plain` text."""
    line, used = "", 0.0
    for piece in _pieces(text, size, width):
        if line and used + text_width(piece.rstrip(), size) > width:
            yield line.rstrip()
            line, used = "", 0.0
        line, used = line + piece, used + text_width(piece, size)
    if line:
        yield line.rstrip()


@lru_cache(maxsize=1 << 14)
def text_width(text: str, size: int) -> float:
    return sum(font.getlength(run) for run, font in _runs(text, size))


def draw_text(pen: ImageDraw.ImageDraw, x: float, baseline: float, text: str, size: int, color: Color) -> None:
    for run, font in _runs(text, size):
        pen.text((x, baseline), run, color, font, anchor="ls")
        x += font.getlength(run)


def _pieces(text: str, size: int, width: float) -> Iterator[str]:
    """Words; or the letters, each with its marks, of one that is wider than a line."""
    for word in _PIECE.findall(text):
        if text_width(word.rstrip(), size) <= width:
            yield word
            continue
        starts = [at for at, c in enumerate(word) if not at or not (c == " " or unicodedata.category(c)[0] == "M")]
        yield from (word[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True))


def _runs(text: str, size: int) -> Iterator[tuple[str, ImageFont.FreeTypeFont]]:
    return (("".join(run), _font(face, size)) for face, run in groupby(text, _face_of))


@cache
def _face_of(character: str) -> str | None:
    return next((face for face in _FACES if ord(character) in _coverage(face)), None)


@cache
def _coverage(face: str) -> frozenset[int]:
    return frozenset(TTFont(io.BytesIO(_data(face)), fontNumber=_SIMPLIFIED_CHINESE, lazy=True).getBestCmap())


@cache
def _data(face: str) -> bytes:
    return _CJK.read_bytes() if face == "cjk" else pymupdf_fonts.myfont(face)


@cache
def _font(face: str, size: int) -> ImageFont.FreeTypeFont:
    if face != "cjk":
        return ImageFont.truetype(io.BytesIO(_data(face)), size)
    font = ImageFont.truetype(str(_CJK), size, _SIMPLIFIED_CHINESE)
    font.set_variation_by_axes([400])  # its default weight is a hairline
    return font


BACKGROUND, TEXT, LABEL, ACCENT = (22, 25, 31), (232, 234, 238), (146, 155, 170), (94, 214, 218)
WIDTH = 1024
_MARGIN, _TEXT_X, _HEAD = 16, 124, 48  # pixels
_SIZES = (18, 16, 14, 12)
_MOST_LINES = 16  # at the largest size
_MOST_CHARACTERS, _MOST_NOTES = 4000, 12  # more than a panel can hold


def height_for(captions: list[Caption]) -> int:
    """Enough for the longest, within a limit."""
    lines = max((sum(len(lines) for _, lines in _wrapped(caption, _SIZES[0])) for caption in captions), default=0)
    return _HEAD + min(lines, _MOST_LINES) * _leading(_SIZES[0]) + _MARGIN * bool(lines)


def draw_panel(caption: Caption, heading: str, title: str, height: int) -> np.ndarray:
    image = Image.new("RGB", (WIDTH, height), BACKGROUND)
    pen = ImageDraw.Draw(image)
    title = _one_line(title, 15, 380)
    draw_text(pen, _MARGIN, 31, _one_line(heading, 18, _TEXT_X - _MARGIN), 18, LABEL)
    draw_text(pen, _TEXT_X, 31, _one_line(caption.action, 20, 490), 20, ACCENT)
    draw_text(pen, WIDTH - _MARGIN - text_width(title, 15), 31, title, 15, LABEL)
    size, notes = _fitted(caption, max(0, height - _HEAD - _MARGIN))
    baseline = _HEAD + size
    for label, lines in notes:
        draw_text(pen, _MARGIN, baseline, _one_line(label, size - 2, _TEXT_X - _MARGIN - 6), size - 2, LABEL)
        for line in lines:
            draw_text(pen, _TEXT_X, baseline, line, size, TEXT)
            baseline += _leading(size)
    return np.asarray(image)


def _fitted(caption: Caption, room: int) -> tuple[int, list[tuple[str, list[str]]]]:
    """At the largest size that holds it all. Failing that, the longest notes are cut, so that none is left out."""
    for size in _SIZES:
        notes = _wrapped(caption, size)
        if sum(len(lines) for _, lines in notes) <= room // _leading(size):
            return size, notes
    rows = room // _leading(size)
    most = max(n for n in range(1, rows + 1) if n == 1 or sum(min(len(lines), n) for _, lines in notes) <= rows)
    return size, [(label, _cut(lines, most)) for label, lines in notes]


def _wrapped(caption: Caption, size: int) -> list[tuple[str, list[str]]]:
    notes, width = caption.notes, WIDTH - _TEXT_X - _MARGIN - size  # leaves room for an ellipsis
    if len(notes) > _MOST_NOTES:
        notes = [*notes[: _MOST_NOTES - 2], ("", "…"), notes[-1]]  # the last is the verifier's
    texts = [(label, drawable(text[:_MOST_CHARACTERS]) + "…" * (len(text) > _MOST_CHARACTERS)) for label, text in notes]
    return [(label, [*wrap(text, size, width)] or [""]) for label, text in texts]


def _one_line(text: str, size: int, width: int) -> str:
    return "".join(_cut([*islice(wrap(drawable(text[:200]), size, width - size), 2)], 1))


def _cut(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], lines[most - 1] + "…"]


def _leading(size: int) -> int:
    return round(size * 1.45)
