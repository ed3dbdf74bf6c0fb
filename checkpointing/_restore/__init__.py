"""Restores for a replay what a body reads outside its state, and undoes what the replay changes."""
