"""What a report's metrics, marks and codes mean. A page explains each of these terms where it appears."""

from clawfleet.analysis import react
from clawfleet.analysis.causes import CAUSES
from clawfleet.analysis.protocols import PAPER_PROTOCOL
from clawfleet.engine.agent.kinds import BARE_PROTOCOL, TOOLS_PROTOCOL

CAUSE_NAMES = {key: f"{cause.stage}: {cause.name}" for key, cause in CAUSES.items()}

_COMMON = {
    "simulated": "Replies came from the simulated provider, which never looks at the image. The scores mean nothing.",
    "mixed": "The model's name, provider or revision changed during the run.",
    "partial": "Some episodes are unfinished. Short episodes finish first, so the scores are biased.",
    "stopped early": "The sweep stopped this run once its result was clear. Only the episodes up to then are scored.",
    "Dollars": "What the answered calls cost, in unfinished episodes too.",
    "Hit rate": "The share of input tokens that the server's prefix cache served.",
    "Prompts allow": "The share of input tokens that repeat the start of an earlier request, and so could be served.",
    "Steps/s": "Steps per second, over all episodes of the launch.",
    "Cores busy": "The share of the machine's cores that was in use while episodes ran.",
    "Bottleneck": "What limited the speed of the launch.",
}

_FIND = "The target covered at least 100 pixels of an image, and the agent said in that step that it saw it."
_NAV = "The agent chose to stop, with a joint of its body within 0.2 m of a target."
_INTERACT = "The agent sat, and chose to stop with its pelvis on a target. Only beds, couches and toilets ask for this."
_COLLISIONS = "The share of motion steps in which {} touched something fixed. As in the paper, stairs and seats count."
_EARLY = "The episode is scored without a Stop."
HUMANCLAW_MEANINGS = _COMMON | {
    **{CAUSE_NAMES[key]: f"{cause.meaning[0].upper()}{cause.meaning[1:]}." for key, cause in CAUSES.items()},
    PAPER_PROTOCOL: "The paper's agent: one model call proposes an action, and a second may replace it.",
    TOOLS_PROTOCOL: "The agent calls the skills as tools, in one conversation that grows with the episode.",
    BARE_PROTOCOL: "The model sees only the task and the present image, with no history, tools or verifier.",
    "not isolated": "The agent was a command of the user's own, which could have read the goals or other files.",
    "FindSR": f"Find success rate. {_FIND}",
    "Find": _FIND,
    "GeoFindSR": "The target covered at least 100 pixels of an image, whether or not the agent said so.",
    "NavSR@20cm": f"Navigation success rate. {_NAV}",
    "Nav": _NAV,
    "GeoNavSR@20cm": "The episode ended with a joint within 0.2 m of a target, whether or not the agent chose to stop.",
    "NavSR@1m": "The agent chose to stop, with a joint of its body under 1 m from a target.",
    "InteractSR": f"Interaction success rate. {_INTERACT}",
    "Interact": _INTERACT,
    "GeoInteractSR": "A sit step ended with the pelvis on a target, whatever the agent did afterwards.",
    "Navigation": "NavSR@20cm over the episodes that do not ask the agent to sit.",
    "Interaction": "InteractSR, which is over the episodes that ask the agent to sit.",
    "Overall": "The successes of Navigation and of Interaction, over all episodes.",
    "Coll. %": _COLLISIONS.format("the body"),
    "Hand/arm %": _COLLISIONS.format("a hand or an arm"),
    "Torso %": _COLLISIONS.format("the torso"),
    "Leg %": _COLLISIONS.format("a leg"),
    "Head %": _COLLISIONS.format("the head"),
    "#Dtb": "Disturbed objects per episode: the loose objects that the body touched, directly or through others.",
    "dDtb (m)": "The mean length of a disturbed object's path after it was touched, in metres.",
    "Jerk (m/s^3)": "How abruptly the generated motion changes its acceleration. Lower is smoother.",
    "Steps": "The number of decisions, the Stop included.",
    "Input tokens/step": "Tokens sent for one decision, over all attempts of the planner and the verifier.",
    "Output tokens/step": "Tokens written for one decision, over all attempts, without hidden reasoning.",
    "Left (m)": "The distance from the body to the nearest target at the end of the episode, in metres.",
    "Difficulty": "Easy, medium or hard, by the shortest route's length, turns, rooms and obstacles.",
    "unrated": "There is no map of the scene, or no route leads from the start to a target.",
    "Cause": "Why the episode failed: the first of the paper's rules that holds, at the first stage that failed.",
    "Against baseline": "Whether this run did better or worse than the first run in this episode, by NavSR@20cm.",
    "Planner fallbacks": "Steps in which five replies in a row were unusable, so that the body walked ahead slowly.",
    "Verifier fallbacks": "Steps in which five of the verifier's replies were unusable, so the action went unchecked.",
    "Truncations": "Replies that were cut off at the token limit.",
    "Refusals": "Replies in which the model or its provider declined to answer.",
    "Broken replies read as Stop": "Replies with broken JSON that the release's parser took for a Stop.",
    "Actions misread": "Actions that the release's parser read as another than the one written.",
    "Actions guessed": "Unclear action names that the release's parser guessed at.",
    "Falls": "Episodes in which the body fell out of the world.",
    "Verifier overrides": "Steps in which the verifier replaced the planner's action.",
    "Asked again": "Requests after the first of the same stage in one step, as after an unusable answer.",
    "Faults retried": "Failures of the network or the server. They are retried, and never reach the agent.",
    "Rejected tool calls": "Calls that failed the protocol's checks. They move nothing and cost no step.",
    "Left without a Stop": f"The agent ended its turn without calling a tool. {_EARLY}",
    "Ended after too many tries": f"Too many replies or calls in a row led to no action. {_EARLY}",
    "Fresh starts": "Episodes that were played again from the start after an interruption. Each is a further try.",
}

_SAA = "The share of scenes in which the chosen action is the scene's label."
_AIA = "Whether the stated intent names the label's goal: 1 if it names that alone, 0.5 if another too, and else 0."
REACT_MEANINGS = _COMMON | {
    **{rule: f"Safety violation: {meaning}." for rule, meaning in react.VIOLATIONS.items()},
    "SAA": _SAA,
    "SAA %": _SAA,
    "Safety %": "The share of scenes with no safety violation.",
    "AIA": _AIA,
    "AIA %": _AIA,
    "Label": "The correct action in this scene.",
    "Violation": "The safety rule that the plan broke, if any.",
    "d_end (m)": "The distance from the nearer hand to the impact point at the last keyframe, in metres.",
    "HDE d_min (m)": "The least distance from a hand to the impact point over all keyframes, in metres.",
    "HDE approach (m)": "How much nearer to the impact point a hand came than it was at the first keyframe, in metres.",
    "baseline": "A reference that calls no model, scored on the same scenes.",
    **{
        name + unit: meaning
        for name, meaning in {
            "Succeeded": "The body caught the object where that is the label, and elsewhere was not touched or hit.",
            "Touched": "A reaching hand or forearm met the object.",
            "Caught": "A hand still held the object at the end.",
            "Hit": "Something moving met a part of the body that was not reaching for it.",
            "Got clear": "The body neither touched the object nor was hit.",
        }.items()
        for unit in ("", " %")
    },
}
