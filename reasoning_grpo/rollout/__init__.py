"""Generation and rewards: the rollout manager, its workers, and the engines."""
