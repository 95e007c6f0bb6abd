"""The prompt, rule and keywords. The paper publishes none, so these are ours, and a user can replace each file."""
