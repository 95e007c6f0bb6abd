import pytest

from clawfleet import InputError
from clawfleet.schedulers.budget import BudgetLimit


@pytest.mark.parametrize("given", [1500, 1500.0, "1500", "$1,500", "1500 USD", " 1.5k usd", "$1.5K", "1_500.00$"])
def test_dollars_as_people_write_them(given):
    assert BudgetLimit.read(given, "") == BudgetLimit(1500, in_dollars=True)


@pytest.mark.parametrize("given", ["5Mtokens", "5 M tokens", "5,000,000 Tokens", ".005B tokens", "5000k token"])
def test_tokens_as_people_write_them(given):
    assert BudgetLimit.read(given, "") == BudgetLimit(5e6, in_dollars=False)


@pytest.mark.parametrize(
    "given", ["5M", 50_000_000, "1,5", "$5 tokens", "", "0", -1, "20 eur", True, float("inf"), "nan", "9" * 99]
)
def test_anything_else_is_refused(given):
    with pytest.raises(InputError, match="--budget: expected an amount"):
        BudgetLimit.read(given, "--budget")
