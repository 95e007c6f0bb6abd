"""What a run's pending batches take from its budgets."""

import uuid

from clawfleet.runs.till import Till
from clawfleet.schedulers.budget import Cost

_NOTHING = Cost()


class Deposit:
    """Others wait for a reservation to come back. So a batch that nobody is following counts as spent instead."""

    def __init__(self, till: Till, spent: Cost) -> None:
        self._till, self._id, self._spent = till, uuid.uuid4().hex, _NOTHING
        self.set(spent=spent)

    def set(self, *, reserved: Cost = _NOTHING, spent: Cost = _NOTHING) -> None:
        self._till.pay(spent.minus(self._spent), self._id)
        self._spent = spent
        for purse in self._till.purses:
            purse.reserve(self._id, reserved)

    def covers(self, more: Cost, first: bool) -> bool:
        """Stops the model if `more` is for the `first` request of a batch, and no wait would pay for it."""
        purses = self._till.purses
        if first and (empty := [purse for purse in purses if not purse.can_ever_pay(more)]):
            self._till.gate.stop(empty[0].refusal(more))
        return all(purse.can_pay_now(more) for purse in purses)
