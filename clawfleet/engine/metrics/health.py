"""Counts that say how far an episode's score can be trusted, and where its time went. They add up across episodes."""

from clawfleet.engine.records import Call, Log

FALL_M = 5.0  # a drop below the spawn of more than any storey: the body has left the world


def health(log: Log) -> dict[str, float]:
    decisions = [step.decision for step in log.steps]
    heights = [view.root[1] for view in log.views]
    misreadings = {
        "actions_misread": sum(d.misreadings.count("other_action") for d in decisions),
        "actions_guessed": sum(d.misreadings.count("guess") for d in decisions),
    }
    return {
        "steps": len(decisions),
        **call_health(log.calls),
        "planner_fallbacks": sum(d.fallback == "planner" for d in decisions),
        "verifier_fallbacks": sum(d.fallback == "verifier" for d in decisions),
        "broken_replies_read_as_stop": sum(d.salvaged and d.proposed.is_stop for d in decisions),
        **(misreadings if log.start.settings_digest else {}),  # an older journal does not record them
        "verifier_overrides": sum(d.action != d.proposed for d in decisions),
        "falls": int(heights[0] - min(heights) > FALL_M),
        "chunks": len(log.moves),
        "batches": sum(1 / move.batch_size for move in log.moves),  # this episode's share of each
        "agent_s": sum(step.agent_s for step in log.steps),
        "motion_s": sum(move.motion_s for move in log.moves),
        "world_s": sum(move.world_s for move in log.moves),
    }


def call_health(calls: list[Call]) -> dict[str, float]:
    replies = [call.reply for call in calls]
    return {
        "calls": len(replies),
        "simulated_calls": sum(reply.simulated for reply in replies),
        "repeated_attempts": sum(call.attempt > 0 for call in calls),
        "truncations": sum(reply.truncated for reply in replies),
        "refusals": sum(reply.refused for reply in replies),
        "faults_retried": sum(len(reply.faults) for reply in replies),
        "timeouts": sum(reply.faults.count("timeout") for reply in replies),
    }
