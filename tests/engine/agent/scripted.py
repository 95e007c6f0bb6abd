"""Helpers for the agents' tests."""


def described(action):
    """An action as the golden cases give it."""
    fields = ("skill", "cond", "action_id", "action_name")
    return {name: getattr(action, name) for name in fields} | {"action_text": action.text}
