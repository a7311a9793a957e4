"""Chats with images, for vision-language models."""
