"""HumanCLAW as an environment that a trainer resets and steps."""
