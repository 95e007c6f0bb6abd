"""An agent of the user's own, held to the rules that the planner keeps."""

import asyncio
from dataclasses import replace

from clawfleet.engine.agent.actions import parse_action
from clawfleet.engine.agent.attempts import prompt_of, sendable
from clawfleet.engine.agent.decision import Decision, Exchange, Model
from clawfleet.engine.agent.declared import Declared
from clawfleet.engine.agent.extraction import after_thinking, extract_object
from clawfleet.engine.agent.interface import Agent, Choice, Observation, offering
from clawfleet.engine.agent.source import AgentSource
from clawfleet.engine.ports import EpisodeError
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.world.readings import View

_PNG = b"\x89PNG\r\n\x1a\n"


class CustomAgent:
    """Passes on the ego image, and nothing else of the view."""

    def __init__(self, source: AgentSource, model: Model, goal: str, seed: int, declared: Declared = ()) -> None:
        self._source = source
        with offering(declared):
            self._kind = source.load()
        self._declared = declared
        self._agent: Agent | None = None
        self._model = model
        self._goal = goal
        self._seed = seed
        self._step = 0

    async def decide(self, view: View) -> Decision:
        line, where = _Line(self._model), f"agent {self._source.name}, step {self._step}"
        skills = tuple(f"{skill.form}: {skill.explanation}" for skill in self._declared)
        seen = Observation(
            goal=self._goal, image=view.png or b"", step=self._step, seed=self._seed, ask=line.ask, skills=skills
        )
        try:
            with offering(self._declared):
                if self._agent is None:
                    self._agent = self._kind()
                choice = await self._agent.act(seen)
                if isinstance(choice, Choice):
                    replace(choice)  # checks it again: a module's constant may date from a run with other weights
        except (Exception, SystemExit, _Cut) as error:
            await line.close()
            raise EpisodeError(f"{where}: {self._source.explain(error)}") from error
        await line.close()
        if not isinstance(choice, Choice):
            raise EpisodeError(f"{where}: act returned {choice!r:.80}, not a clawfleet.Choice")
        self._step += 1
        action = parse_action({"action_name": choice.action}, self._declared)
        return Decision(action=action, proposed=action, visible_state=choice.visible_state, exchanges=line.exchanges)


class _Cut(BaseException):
    """No answer will come. It passes an agent's `except Exception`, since a fault must never become an action."""


class _Line:
    """One step's questions. They go one at a time, so that a replay meets them in the journal's order."""

    def __init__(self, model: Model) -> None:
        self.exchanges: list[Exchange] = []
        self._model = model
        self._turn = asyncio.Lock()
        self._failure: Exception | None = None
        self._closed = False

    async def ask(self, *parts: str | bytes) -> str:
        if not parts or not all(isinstance(p, str) or (isinstance(p, bytes) and p.startswith(_PNG)) for p in parts):
            raise TypeError("ask takes texts, and images as the bytes of a PNG")
        request = sendable(tuple(part if isinstance(part, str) else Image(part) for part in parts))
        async with self._turn:
            if self._closed or self._failure:
                raise _Cut("asked after its step had ended")
            try:
                await asyncio.sleep(0)  # lets other questions queue, also when the journal answers at once
                text = (await self._model.ask("planner", request)).text
            except asyncio.CancelledError:
                self._failure = EpisodeError("the agent cancelled a question, so its score would depend on timing")
                raise
            except Exception as error:
                self._failure = error
                raise _Cut from None
        found = extract_object(after_thinking(text))
        response = found.fields if found and not found.inner else text
        self.exchanges.append(Exchange(stage="planner", prompt=prompt_of(request), response=response))
        return text

    async def close(self) -> None:
        """Raises what a question met, whatever the agent made of it."""
        async with self._turn:  # a call in flight is paid for, and belongs to this step
            self._closed = True
        if self._failure:
            raise self._failure
