"""An episode step by step, from its journal."""

import math
from collections.abc import Sequence
from dataclasses import replace

from clawfleet.analysis.site.episodes import Detail, Moment, Passage
from clawfleet.analysis.site.humanclaw.origin import Origin
from clawfleet.analysis.site.humanclaw.replies import reply_passage, text_of
from clawfleet.analysis.site.humanclaw.scores import PARTS
from clawfleet.analysis.site.humanclaw.shapes import from_above, shapes_of
from clawfleet.analysis.site.humanclaw.step_files import from_step_files
from clawfleet.engine.metrics.collision import colliding_groups, select_floor
from clawfleet.engine.metrics.interact import ends_seated
from clawfleet.engine.records import Call, Log, Move, Step
from clawfleet.engine.store import journal
from clawfleet.engine.world.frames import swap
from clawfleet.engine.world.readings import View
from clawfleet.errors import InputError

_STRIDE = 3  # frames between the points of a path


def detail_of(origin: Origin) -> Detail:
    try:
        log = journal.read(origin.journal)[0] if origin.journal else None
    except InputError as error:
        return from_step_files(origin, f"Damaged: {error}.")
    if not log:
        return from_step_files(origin, "There is no journal.")
    views = log.views
    moments = [_step(log, step, _seen(log, view)) for step, view in zip(log.steps, views, strict=False)]
    if len(views) > len(log.steps):
        moments.append(replace(_seen(log, views[-1]), title="Out of steps" if log.finished else "Not decided yet"))
    return Detail(moments=moments, shapes=shapes_of(origin, [view.root for view in views], views[0].target_boxes))


def _seen(log: Log, view: View) -> Moment:
    in_view = view.target_pixels >= log.start.scoring.find_pixel_threshold
    return Moment(
        title="",
        images=[view.thumbnail] if view.thumbnail else [],
        good=[f"target in view, {view.target_pixels:,} px"] if in_view else [],
        place=from_above(view.root)[0],
        facing=(round(math.sin(view.heading), 3), round(math.cos(view.heading), 3)),
    )


def _step(log: Log, step: Step, seen: Moment) -> Moment:
    decision, calls = step.decision, [call for call in log.calls if call.step == step.step]
    passages = [reply_passage(said.stage, said.response, said.error) for said in decision.exchanges]
    if not passages and decision.visible_state:
        passages = [Passage("Agent", [("Sees", text_of(decision.visible_state))])]
    if decision.action != decision.proposed:
        replaced = f"Verifier replaced {decision.proposed.action_name}"
        passages[-1:] = [replace(last, title=replaced, alert=True) for last in passages[-1:]]
    flaws = {
        f"{decision.fallback} fallback": decision.fallback,
        "overridden": decision.action != decision.proposed,
        "broken reply": decision.salvaged,
        "action misread": "other_action" in decision.misreadings,
        "action guessed": "guess" in decision.misreadings,
        "truncated": any(call.reply.truncated for call in calls),
        "refused": any(call.reply.refused for call in calls),
    }
    moment = replace(
        seen,
        title=decision.action.action_name,
        passages=[*passages, *_unusable(calls, decision.salvaged)],
        bad=[flaw for flaw, held in flaws.items() if held],
    )
    return _moved(log, moment, step.move) if step.move else moment


def _unusable(calls: Sequence[Call], salvaged: bool) -> list[Passage]:
    """The raw replies that the parsed ones do not show."""
    last = {call.stage: call.attempt for call in calls}
    fields = [
        (f"{call.stage.capitalize()}, attempt {call.attempt + 1}", call.reply.text)
        for call in calls
        if call.attempt < last[call.stage] or (salvaged and call.stage == "planner")
    ]
    return [Passage("Raw replies", fields, alert=True)] if fields else []


def _moved(log: Log, moment: Moment, move: Move) -> Moment:
    spawn, rules, played = log.start.spawn, log.start.scoring, move.played
    floor = select_floor(spawn.body_min_y, spawn.floor_hits, rules.floor_select_epsilon_m)[0]
    clearance = rules.fixed_contact_min_height_m
    hits = [contact for contact in played.contacts if colliding_groups([contact], floor, clearance)]
    groups = colliding_groups(hits, floor, clearance)
    parts = ", ".join(name.lower() for group, name in PARTS.items() if group in groups)
    # A pose's translation is not quite the pelvis, which the views give.
    way = swap(played.poses.transl)
    path = from_above(way + (played.view.root - way[-1]))
    return replace(
        moment,
        good=[*moment.good, *["ends seated"] * ends_seated(played.contacts, spawn.targets, len(move.chunk))],
        bad=[*moment.bad, *[f"collision: {parts}"] * bool(hits)],
        path=path[_STRIDE - 1 :: _STRIDE],
        hits=[path[hits[0].frame]] if hits else [],
    )
