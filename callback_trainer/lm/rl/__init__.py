"""Reinforcement learning: from prompts to batches of sampled answers with their advantages."""
