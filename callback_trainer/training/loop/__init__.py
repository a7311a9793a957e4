"""The loop: a run, its epochs, steps and updates, and the guards around the stages."""
