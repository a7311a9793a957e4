"""Chats: their turns, their template, and which of their tokens are learnt."""
