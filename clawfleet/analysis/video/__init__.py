"""Videos of stored rollouts."""
