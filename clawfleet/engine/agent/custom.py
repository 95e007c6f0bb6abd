"""Runs a user's own agent in the episode loop, and lends it the built-in planner and verifier.

`CustomAgent` gives it the same guarantees as the planner has: its requests can be replayed, and a fault never becomes
an action.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

from clawfleet.engine.agent.actions import NO_ACTION, DeclaredActions, field_text
from clawfleet.engine.agent.decision import Action, Decision, EarlyEnd, EpisodeModel, Exchange, RequestStage
from clawfleet.engine.agent.interface import (
    Agent,
    AskFunction,
    Choice,
    Observation,
    allow_declared_actions,
    parse_choice,
)
from clawfleet.engine.agent.loading import AgentSource
from clawfleet.engine.agent.parsers import after_thinking, extract_object
from clawfleet.engine.agent.planner import BASELINE, PlannerAgent, Proposal, Review, Variant
from clawfleet.engine.ports import EpisodeError
from clawfleet.engine.vlm.messages import Image, Reply, Request, prompt_of, utf8_safe
from clawfleet.engine.world.interface import View
from clawfleet.utils.printing import capture_prints

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ACTING: ContextVar["CustomAgent"] = ContextVar("acting")


@dataclass(frozen=True, kw_only=True)
class EpisodeBrief:
    """What a user's agent is told about its episode at every step."""

    key: str
    goal: str
    seed: int
    declared: DeclaredActions = ()

    def observation(self, step: int, view: View, ask: AskFunction) -> Observation:
        """Of the view, it passes on only the ego image and what `--observe` names."""
        return Observation(
            goal=self.goal,
            image=view.png or b"",
            step=step,
            seed=self.seed,
            ask=ask,
            skills=tuple(f"{skill.form}: {skill.explanation}" for skill in self.declared),
            episode=self.key,
            depth=view.depth,
            proprioception=view.senses.proprioception if view.senses else None,
            collisions=view.senses.collisions if view.senses else None,
        )

    def decision(self, choice: Choice, exchanges: Sequence[Exchange]) -> Decision:
        return own_decision(
            parse_choice(choice.action, self.declared), choice.visible_state, choice.reasoning, exchanges
        )


def own_decision(action: Action, visible_state: str, reasoning: str, exchanges: Sequence[Exchange] = ()) -> Decision:
    """The decision of a user's agent, policy or trainer."""
    if reasoning:  # it comes first, so that a step's file holds the last model call if there was one
        said = {"visible_state": visible_state, "low_level_action_reasoning": reasoning}
        exchanges = [Exchange(stage="planner", prompt="", response=said), *exchanges]
    early_end: EarlyEnd | None = "turn_ended" if action == NO_ACTION else None
    return Decision(
        action=action, proposed=action, visible_state=visible_state, exchanges=[*exchanges], early_end=early_end
    )


class Planner:
    """The built-in planner, for use inside an agent's `act`. It has the run's prompts and the episode's history.

    The arguments are the flags of the same names. The first planner that an episode uses decides them.
    """

    def __init__(self, *, history: int | None = None, images: int = 1, mid_level_goal: bool = True) -> None:
        if images < 1 or (history or 0) < 0:
            raise ValueError("a planner needs at least one image, and a history that is not negative")
        self._variant = Variant(history=history, images=images, mid_level_goal=mid_level_goal)

    async def act(self, observation: Observation, note: str = "") -> Choice:
        """Proposes an action. `note` is added to the end of the prompt."""
        return await _acting().propose(self._variant, observation, note)


class Verifier:
    """The built-in verifier, for use inside an agent's `act`. It asks the model only about risky actions."""

    async def review(self, observation: Observation, choice: Choice) -> Choice:
        """Returns `choice`, or the action that the model puts in its place."""
        return await _acting().review(observation, choice)


def _acting() -> "CustomAgent":
    if (agent := _ACTING.get(None)) is None:
        raise RuntimeError("the planner and the verifier work only inside an agent's `act`, during a run")
    return agent


class CustomAgent:
    """Adapts a user's `Agent` to the episode loop."""

    def __init__(
        self,
        source: AgentSource,
        model: EpisodeModel,
        brief: EpisodeBrief,
        make_planner: Callable[[EpisodeModel, Variant], PlannerAgent],
        log: Callable[[str], None],
    ) -> None:
        self._source, self._brief, self._make_planner, self._log = source, brief, make_planner, log
        with allow_declared_actions(brief.declared):
            source.load()
        self._agent: Agent | None = None
        self._requests = _SerialRequests(model)
        self._choices: list[tuple[Action, str]] = []  # with each one's `visible_state`
        self._planner: PlannerAgent | None = None
        self._proposal: Proposal | None = None  # this step's latest
        self._review: Review | None = None

    async def decide(self, view: View) -> Decision:
        """The agent has a task of its own, so that a `CancelledError` from its code is not taken for the episode's."""
        deciding = asyncio.create_task(self._decide(view))
        try:
            return await asyncio.shield(deciding)
        finally:
            deciding.cancel()
            await self._requests.cancel()
            await asyncio.gather(deciding, return_exceptions=True)

    async def _decide(self, view: View) -> Decision:
        step, requests = len(self._choices), self._requests
        where, observation = (
            f"agent {self._source.name}, step {step}",
            self._brief.observation(step, view, requests.open()),
        )
        self._loop = asyncio.get_running_loop()
        self._view, self._proposal, self._review = view, None, None
        token = _ACTING.set(self)
        try:
            with allow_declared_actions(self._brief.declared), capture_prints(self._print, self._source.echo):
                if self._agent is None:
                    self._agent = self._source.make()
                choice = await self._agent.act(observation)
                if isinstance(choice, Choice):
                    replace(choice)  # validates it again: a module-level constant may predate this run's weights
        except (Exception, SystemExit, asyncio.CancelledError, _RequestAborted) as error:
            await requests.close()
            raise EpisodeError(f"{where}: {self._source.explain(error)}") from error
        finally:
            _ACTING.reset(token)
        await requests.close()
        if not isinstance(choice, Choice):
            raise EpisodeError(f"{where}: act returned {choice!r:.80}, not a clawfleet.Choice")
        decision = self._brief.decision(choice, requests.exchanges)
        if self._planner:
            decision = self._with_planner(self._planner, decision, choice)
        self._choices.append((decision.action, choice.visible_state))
        return decision

    async def propose(self, variant: Variant, observation: Observation, note: str) -> Choice:
        proposal = self._proposal = await self._planner_for(variant).propose(self._view_in(observation), note)
        self._review = None
        return Choice(proposal.action.action_name, field_text(proposal.visible_state))

    async def review(self, observation: Observation, choice: Choice) -> Choice:
        planner = self._planner_for(BASELINE)
        action = parse_choice(choice.action, self._brief.declared)
        if not (self._proposal and self._proposal.action.action_name in (choice.action, action.action_name)):
            self._proposal = _own_proposal(action, choice.visible_state)
        proposal = self._proposal
        review = self._review = await planner.review(self._view_in(observation), proposal)
        return choice if review.action == proposal.action else replace(choice, action=review.action.action_name)

    def _print(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._log, text)  # the agent may print from a thread

    def _view_in(self, observation: Observation) -> View:
        """The agent may have changed the observation's image, for example by drawing on it."""
        return replace(self._view, png=observation.image, depth=observation.depth)

    def _planner_for(self, variant: Variant) -> PlannerAgent:
        if self._planner is None:
            self._planner = self._make_planner(self._requests, variant)
            for action, visible_state in self._choices:
                self._planner.history.add(_own_proposal(action, visible_state).plan, {}, action, action)
        return self._planner

    def _with_planner(self, planner: PlannerAgent, own: Decision, choice: Choice) -> Decision:
        """Tells the planner what was done, and adds what it and the verifier said to the decision."""
        proposal = self._proposal or _own_proposal(own.action, choice.visible_state)
        review = self._review or planner.unreviewed(proposal)
        if overruled := review.action.action_name not in (choice.action, own.action.action_name):
            review = replace(review, action=own.action, fields={"verdict": "replace", "reason": choice.reasoning})
        theirs = planner.conclude(self._view, proposal, review)
        return replace(
            theirs,
            proposed=own.action if overruled else theirs.proposed,  # only the verifier's overrides are counted
            visible_state=own.visible_state,
            exchanges=[*own.exchanges, *theirs.exchanges],
            early_end=own.early_end,
        )


def _own_proposal(action: Action, visible_state: str) -> Proposal:
    return Proposal(action, {"action_name": action.action_name, "visible_state": visible_state}, visible_state)


class _RequestAborted(BaseException):
    """Raised in the user's agent when no reply will come. `except Exception` cannot turn it into an action."""


class _SerialRequests:
    """An agent's model requests. They are sent one at a time, so that a replay makes them in the journal's order."""

    def __init__(self, model: EpisodeModel) -> None:
        self.exchanges: list[Exchange] = []  # this step's, through `Observation.ask`
        self._model = model
        self._lock = asyncio.Lock()
        self._failure: Exception | None = None
        self._sending: asyncio.Task[Reply] | None = None
        self._closed = True

    def open(self) -> AskFunction:
        """Begins a step, and returns its `Observation.ask`."""
        exchanges = self.exchanges = []
        self._closed = False

        async def ask(*parts: str | bytes) -> str:
            images = [part for part in parts if not isinstance(part, str)]
            if not parts or not all(isinstance(image, bytes) and image.startswith(_PNG_SIGNATURE) for image in images):
                raise TypeError("ask takes texts, and images as the bytes of a PNG")
            if exchanges is not self.exchanges:
                raise _RequestAborted("asked after its step had ended")
            request = utf8_safe(tuple(part if isinstance(part, str) else Image(part) for part in parts))
            text = (await self.ask("planner", request)).text
            found = extract_object(after_thinking(text))
            response = found.fields if found and not found.inner else text
            exchanges.append(Exchange(stage="planner", prompt=prompt_of(request), response=response))
            return text

        return ask

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        try:
            async with self._lock:
                if self._closed or self._failure:
                    raise _RequestAborted("asked after its step had ended")
                await asyncio.sleep(0)  # lets concurrent requests queue up, even when a replay answers at once
                # The client, its checks and the permits are shared by many episodes, so a timeout of the agent's
                # must not reach them. The request goes on, and its reply is journalled.
                self._sending = asyncio.create_task(self._model.ask(stage, request))
                return await asyncio.shield(self._sending)
        except asyncio.CancelledError:
            self._failure = EpisodeError("the agent cancelled a question, so its score would depend on timing")
            raise
        except Exception as error:
            self._failure = error
            raise _RequestAborted from None

    async def pause(self, seconds: float) -> None:
        await self._model.pause(seconds)

    async def close(self) -> None:
        """Ends the step, and raises any error that a request met, even if the user's agent caught it."""
        async with self._lock:  # waits for a request in flight, which is billed and belongs to this step
            self._closed = True
        if self._sending:
            await asyncio.gather(self._sending, return_exceptions=True)
        if self._failure:
            raise self._failure

    async def cancel(self) -> None:
        """Cancels the request in flight, when the episode itself is cancelled."""
        if self._sending:
            self._sending.cancel()
            await asyncio.gather(self._sending, return_exceptions=True)
