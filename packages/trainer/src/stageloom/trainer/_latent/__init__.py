"""The trainer's use of stageloom.hiddens."""
