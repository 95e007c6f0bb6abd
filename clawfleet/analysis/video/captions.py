"""Captions of a composed video: reads the model's reasoning, and draws it in a panel under the two views.

Each character is drawn with the first system font that has it. Pillow's own font is the last resort.
"""

import json
import os
import re
import subprocess
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from clawfleet.analysis.humanclaw import PLANNER_LABELS
from clawfleet.analysis.replay import StoredRollout
from clawfleet.utils.validation import read_object

Color = tuple[int, int, int]

BACKGROUND, _TEXT, _LABEL, _ACCENT = (22, 25, 31), (232, 234, 238), (146, 155, 170), (94, 214, 218)
WIDTH = 1024
_MARGIN, _TEXT_X, _HEADER = 16, 124, 48  # pixels
_SIZES = (18, 16, 14, 12)  # font sizes to try, in order
_MAX_LINES = 16  # at the largest size
_MAX_CHARACTERS, _MAX_NOTES = 4000, 12  # both more than a panel can hold
_NOT_PROSE = ("action_id", "action_name", "additional_info")  # fields of a reply that are not shown
_WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"  # CJK characters, after any of which a line may break
_WORD = re.compile(f"(?:[{_WIDE}]|[^ {_WIDE}]+)[、。，！？：；）」』]* ?")
_SELECTORS = "\ufe0e\ufe0f"  # variation selectors, which have no glyph
_MISSING = "□"
_FONT_QUERY = ("fc-match", "--sort", "--format", r"%{index}\t%{charset}\t%{file}\n", "sans-serif")
_FONT_QUERY_TIMEOUT_S = 60  # the first call on a machine may have to index its fonts


@dataclass(frozen=True)
class Caption:
    action: str  # the action that was executed
    notes: list[tuple[str, str]]  # (label, text) for each part of the reasoning


def read_captions(rollout: StoredRollout) -> list[Caption]:
    """One caption for each step that has motion, and one more for a final decision that has none."""
    folder, moves = rollout.folder, len(rollout.starts) - 1
    actions = [text.partition(": ")[2] or text for text in rollout.before.texts("step_action_text")]
    if len(actions) != moves:
        raise rollout.before.error("step_action_text", f"has {len(actions)} entries for {moves} steps")
    if moves < rollout.manifest.episode.max_steps:
        # The release saves its poses after a crash too, and only its metrics tell a Stop from a crash.
        ended = any((folder / name).exists() for name in ("health.json", "metrics.json"))
        actions.append("Stop/Stand" if ended else "End")
    return [Caption(action, _read_notes(folder, step)) for step, action in enumerate(actions)]


def _read_notes(folder: Path, step: int) -> list[tuple[str, str]]:
    """What the planner and the verifier said, from the step's files."""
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


def panel_height(captions: list[Caption]) -> int:
    """The height that the longest caption needs, up to a limit."""
    lines = max((sum(len(lines) for _, lines in _wrap_notes(caption, _SIZES[0])) for caption in captions), default=0)
    return _HEADER + min(lines, _MAX_LINES) * _line_height(_SIZES[0]) + _MARGIN * bool(lines)


def draw_panel(caption: Caption, heading: str, title: str, height: int) -> np.ndarray:
    image = Image.new("RGB", (WIDTH, height), BACKGROUND)
    draw = ImageDraw.Draw(image)
    title = _one_line(title, 15, 380)
    _draw_text(draw, _MARGIN, 31, _one_line(heading, 18, _TEXT_X - _MARGIN), 18, _LABEL)
    _draw_text(draw, _TEXT_X, 31, _one_line(caption.action, 20, 490), 20, _ACCENT)
    _draw_text(draw, WIDTH - _MARGIN - text_width(title, 15), 31, title, 15, _LABEL)
    size, notes = _fit_notes(caption, max(0, height - _HEADER - _MARGIN))
    baseline = _HEADER + size
    for label, lines in notes:
        _draw_text(draw, _MARGIN, baseline, _one_line(label, size - 2, _TEXT_X - _MARGIN - 6), size - 2, _LABEL)
        for line in lines:
            _draw_text(draw, _TEXT_X, baseline, line, size, _TEXT)
            baseline += _line_height(size)
    return np.asarray(image)


def _fit_notes(caption: Caption, height: int) -> tuple[int, list[tuple[str, list[str]]]]:
    """Chooses the largest font size that fits. If none does, shortens the longest notes, so that all still appear."""
    for size in _SIZES:
        notes = _wrap_notes(caption, size)
        if sum(len(lines) for _, lines in notes) <= height // _line_height(size):
            return size, notes
    rows = height // _line_height(size)
    limit = max(n for n in range(1, rows + 1) if n == 1 or sum(min(len(lines), n) for _, lines in notes) <= rows)
    return size, [(label, _truncate(lines, limit)) for label, lines in notes]


def _wrap_notes(caption: Caption, size: int) -> list[tuple[str, list[str]]]:
    notes, width = caption.notes, WIDTH - _TEXT_X - _MARGIN - size  # leaves room for an ellipsis
    if len(notes) > _MAX_NOTES:
        notes = [*notes[: _MAX_NOTES - 2], ("", "…"), notes[-1]]  # the last is the verifier's
    texts = [(label, drawable(text[:_MAX_CHARACTERS]) + "…" * (len(text) > _MAX_CHARACTERS)) for label, text in notes]
    return [(label, [*wrap(text, size, width)] or [""]) for label, text in texts]


def _one_line(text: str, size: int, width: int) -> str:
    return "".join(_truncate([*islice(wrap(drawable(text[:200]), size, width - size), 2)], 1))


def _truncate(lines: list[str], limit: int) -> list[str]:
    return lines if len(lines) <= limit else [*lines[: limit - 1], lines[limit - 1] + "…"]


def _line_height(size: int) -> int:
    return round(size * 1.45)


def drawable(text: str) -> str:
    """The text on one line, without control characters, and with a box for each character that no font has."""
    kept = (c for c in " ".join(text.split()) if unicodedata.category(c) not in ("Cc", "Cf") and c not in _SELECTORS)
    composed = unicodedata.normalize("NFC", "".join(kept))
    return " ".join("".join(c if _has_glyph(c) else _MISSING for c in composed).split())


def wrap(text: str, size: int, width: float) -> Iterator[str]:
    """Breaks text from `drawable` into lines of at most `width` pixels."""
    line, used = "", 0.0
    for piece in _unbreakable_pieces(text, size, width):
        if line and used + text_width(piece.rstrip(), size) > width:
            yield line.rstrip()
            line, used = "", 0.0
        line, used = line + piece, used + text_width(piece, size)
    if line:
        yield line.rstrip()


@lru_cache(maxsize=1 << 14)
def text_width(text: str, size: int) -> float:
    return sum(font.getlength(run) for run, font in _font_runs(text, size))


def _unbreakable_pieces(text: str, size: int, width: float) -> Iterator[str]:
    """Yields words. A word wider than a line is split into letters, each with its combining marks."""
    for word in _WORD.findall(text):
        if text_width(word.rstrip(), size) <= width:
            yield word
            continue
        starts = [at for at, c in enumerate(word) if not at or not (c == " " or unicodedata.category(c)[0] == "M")]
        yield from (word[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True))


def _draw_text(draw: ImageDraw.ImageDraw, x: float, baseline: float, text: str, size: int, color: Color) -> None:
    for run, font in _font_runs(text, size):
        draw.text((x, baseline), run, color, font, anchor="ls")
        x += font.getlength(run)


class _FontFile(NamedTuple):
    path: str
    face: int  # its index in a font collection
    ranges: tuple[range, ...]  # the code points that it has


def _font_runs(text: str, size: int) -> Iterator[tuple[str, ImageFont.FreeTypeFont]]:
    """Splits text into stretches that are drawn with one font."""
    return (("".join(run), _load_font(index, size)) for index, run in groupby(text, _font_index))


@cache
def _has_glyph(character: str) -> bool:
    if _font_index(character) is not None:
        return True
    # Pillow cannot list a font's characters, but draws all the missing ones alike. U+FFFF is never a character.
    glyph, missing = (bytes(_load_font(None, _SIZES[0]).getmask(text)) for text in (character, "\uffff"))
    return glyph != missing


@cache
def _font_index(character: str) -> int | None:
    """The index in `_system_fonts` of the first usable font that has the character. None selects Pillow's font."""
    for index, font in enumerate(_system_fonts()):
        if any(ord(character) in span for span in font.ranges):
            with suppress(OSError):  # a bitmap font, such as colour emoji, loads only at its own sizes
                for size in _SIZES:
                    _load_font(index, size)
                return index
    return None


@cache
def _system_fonts() -> list[_FontFile]:
    """The installed fonts, in fontconfig's order of fallback. Empty if fontconfig is missing or fails."""
    try:
        listing = subprocess.run(_FONT_QUERY, capture_output=True, timeout=_FONT_QUERY_TIMEOUT_S, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    fonts = []
    for line in os.fsdecode(listing).splitlines():
        with suppress(ValueError):
            face, charset, path = line.split("\t", 2)
            spans = (span.split("-") for span in charset.split())  # in hexadecimal, such as "20-7e a0"
            fonts.append(_FontFile(path, int(face), tuple(range(int(s[0], 16), int(s[-1], 16) + 1) for s in spans)))
    return fonts


@cache
def _load_font(index: int | None, size: int) -> ImageFont.FreeTypeFont:
    if index is None:
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    font = _system_fonts()[index]
    return ImageFont.truetype(font.path, size, font.face)
